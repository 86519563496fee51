"""Rules about the source that import-linter cannot check."""

import ast
import pkgutil
import subprocess
import sys

from support.jobs import ROOT, environment

import whyidle
from whyidle.model.kinds import KINDS

SOURCE = ROOT / "src/whyidle"
IN_THE_JOB = ("probe", "journal", "changes", "escaping")


def nodes_in(path):
    return ast.walk(ast.parse(path.read_text()))


def test_code_in_the_job_imports_only_the_standard_library_and_torch():
    paths = [path for name in IN_THE_JOB for path in SOURCE.glob(f"{name}/**/*.py")]
    paths += [path for name in IN_THE_JOB for path in SOURCE.glob(f"{name}.py")]
    imported = set()
    for path in paths:
        for node in nodes_in(path):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    packages = {name.split(".")[0] for name in imported}
    assert packages - sys.stdlib_module_names == {"torch", "whyidle"}
    own = {name.split(".")[1] for name in imported if name.startswith("whyidle.")}
    assert own <= set(IN_THE_JOB)


def test_run_loads_nothing_slow_before_the_job_starts():
    code = "import sys, whyidle.cli.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True)
    assert not {"numpy", "rich", "jinja2", "msgspec"} & set(loaded.split())


def test_only_the_table_spells_a_kind():
    spelt_in = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        for node in nodes_in(path)
        if isinstance(node, ast.Constant) and node.value in KINDS
    }
    assert spelt_in == {"model/kinds.py"}


def test_no_module_hides_a_public_function():
    """Importing a module `whyidle.summary` would replace the function of that name."""
    modules = {module.name for module in pkgutil.iter_modules(whyidle.__path__)}
    assert not modules & set(whyidle.__all__)
