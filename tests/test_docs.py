"""The manual names every kind, cause, gap and flag, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from whyidle import cli
from whyidle.model.gaps import GapId
from whyidle.model.kinds import KINDS, STRAGGLER

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.MULTILINE | re.DOTALL)


def anchors_in(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.+)", without_code_blocks(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links_in(page):
    links = re.findall(r"\]\(([^)\s]+)\)", without_code_blocks(page))
    return [link for link in links if "://" not in link]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page
    if path:
        target = page.parent / path
    if not target.exists():
        return False
    return not anchor or anchor in anchors_in(target)


def section_on(kind):
    _, heading, rest = read(DOCS / "findings.md").partition(f"\n### {kind.name}\n")
    assert heading, f"findings.md has no heading for {kind.name}"
    return rest.partition("\n#")[0]


def flags_in(text):
    """Return the long flags, with torchrun's underscores spelled as dashes."""
    return {flag.replace("_", "-") for flag in re.findall(r"--[a-z][\w-]*", text)}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_kind_has_a_section_that_names_its_causes(kind):
    text = section_on(kind)
    if "(#straggler)" in text:  # The causes that all stragglers share are listed once.
        text += section_on(STRAGGLER)
    assert [cause for cause in kind.causes if f"`{cause}`" not in text] == []


def test_each_gap_id_has_a_row():
    first_cells = re.findall(r"^\|([^|]*)\|", read(DOCS / "messages.md"), flags=re.MULTILINE)
    listed = " ".join(first_cells)
    assert [gap.value for gap in GapId if f"`{gap.value}`" not in listed] == []


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_command_has_a_page_with_its_flags(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")  # Wrapping could split a flag at a dash.
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    flags = flags_in(capsys.readouterr().out)
    documented = flags_in(read(DOCS / "commands" / f"{command}.md"))
    assert flags - documented == {"--help"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in relative_links_in(page) if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    linked = {ROOT / link.partition("#")[0] for link in relative_links_in(readme)}
    assert [page for page in pages if page not in linked] == []
