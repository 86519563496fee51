"""Words a history, and lays it out for a terminal. Its page uses the same words."""

from __future__ import annotations

import functools
import os

from whyidle.escaping import printable
from whyidle.model.history import Group, Grouping, History, ListedRun, Regression, Remedy
from whyidle.render.comparison import change_notes
from whyidle.render.style import WIDTH, Style, kind_title, paragraph
from whyidle.units import count, first_few, money, number, percent_text

MAX_ROWS = 10
MAX_REGRESSIONS = 5
MAX_UNREADABLE = 3
MAX_SCRIPTS = 3
MIN_KEY_WIDTH = 36  # Nearly every cause fits.


def hours_text(hours: float) -> str:
    """Return hours or, for less than one, minutes or seconds."""
    if not hours:
        return "0 h"
    if hours >= 1:
        return f"{number(hours)} h"
    if hours >= 1 / 60:
        return f"{number(60 * hours)} min"
    return f"{number(3600 * hours)} s"


def scope_text(history: History) -> str:
    """Return a phrase such as "12 runs from 2026-03-01 to 2026-03-30"."""
    text = count(history["runs"], "run")
    first = (history["first_started_at"] or "")[:10]
    last = (history["last_started_at"] or "")[:10]
    if first != last:
        return f"{text} from {first} to {last}"
    if first:
        return f"{text} on {first}"
    return text


def headline(history: History) -> str:
    if not history["runs"]:
        return "No run was found."
    share_pct = 100 * history["lost_hours"] / (history["hours"] or 1)
    text = f"{hours_text(history['lost_hours'])} of {hours_text(history['hours'])} were lost"
    text += f" ({percent_text(share_pct)}), summed over ranks."
    if not history["lost_hours"]:
        text = f"No finding names any loss in {hours_text(history['hours'])}, summed over ranks."
    return text


def price_and_mfu_text(history: History) -> str:
    sentences = []
    if history["cost"] is not None:
        lost = money(history["lost_cost"] or 0)
        sentences.append(f"The loss cost {lost}, of {money(history['cost'])} in all.")
    if history["mfu_pct"] is not None:
        sentences.append(f"MFU is {percent_text(history['mfu_pct'])} where it is known.")
    return " ".join(sentences)


@functools.cache
def cause_title(key: str) -> str:
    kind, _, cause = key.partition("/")
    if cause:
        return f"{kind_title(kind)}, {cause}"
    return kind_title(kind)


def group_table(groups: list[Group], by: Grouping) -> list[list[str]]:
    """Return the header and a row for each group. A column that none has is left out."""
    has_mfu = any(group["mfu_pct"] is not None for group in groups)
    has_price = any(group["cost"] is not None for group in groups)
    rows = [[by, "runs", "took", "lost", *["MFU"] * has_mfu, *["lost cost"] * has_price]]
    for group in groups:
        key = group["key"]
        if by == "cause":
            key = cause_title(key)
        mfu = "-"
        if group["mfu_pct"] is not None:
            mfu = percent_text(group["mfu_pct"])
        hours = [hours_text(group["hours"]), hours_text(group["lost_hours"])]
        cost = money(group["lost_cost"] or 0)
        rows.append([key, f"{group['runs']:,}", *hours, *[mfu] * has_mfu, *[cost] * has_price])
    return rows


def remedy_title(remedy: Remedy) -> str:
    title = cause_title(f"{remedy['kind']}/{remedy['cause'] or ''}")
    if remedy["where"]:
        return f"{title} at {remedy['where']}"
    return title


def remedy_gain(remedy: Remedy) -> str:
    text = f"about {hours_text(remedy['saved_hours'])}"
    if remedy["saved_cost"] is not None:
        text += f", worth {money(remedy['saved_cost'])},"
    scripts = first_few(remedy["scripts"], MAX_SCRIPTS)
    return f"{text} in {count(remedy['runs'], 'run')} of {scripts}"


def regression_headline(regression: Regression) -> str:
    text = f"{regression['script']} takes"
    is_one_run = len(regression["after"]) == 1
    if regression["has_recovered"] or is_one_run:
        text = f"{regression['script']} took"
    text += f" {1 / regression['speedup']:.2f}x as long for each {regression['per']}"
    text += f" {'in one run, on' if is_one_run else 'from'} {regression['started_at'][:10]}"
    if regression["revision"]:
        text += f", at revision {regression['revision']}"
    if regression["has_recovered"]:
        return f"{text}. It has since recovered."
    return f"{text}."


def regression_notes(regression: Regression) -> list[tuple[str, str]]:
    notes = change_notes(regression["modules"], regression["changes"])
    if not regression["changes"]:
        notes.append(("Changed", "nothing that is recorded"))
    verdicts = [regression["verdict_before"], regression["verdict_after"]]
    if verdicts[0] != verdicts[1]:
        notes.append(("Verdict", " -> ".join(map(kind_title, verdicts))))
    basis = f"{count(len(regression['before']), 'run')} before, {len(regression['after'])} after"
    interval = regression["speedup_interval"]
    if interval:
        basis += f" (95%: {1 / interval[1]:.2f}x to {1 / interval[0]:.2f}x)"
    if min(len(regression["before"]), len(regression["after"])) == 1:
        basis += ". One run can be slow or fast by chance, so repeat it."
    return [*notes, ("Basis", basis)]


def run_hours(run: ListedRun) -> str:
    if not run.lost_hours:
        return hours_text(run.hours)
    return f"lost {hours_text(run.lost_hours)} of {hours_text(run.hours)}"


def run_details(run: ListedRun) -> str:
    parts = [run.started_at[:16].replace("T", " "), run.user, run.script]
    if run.status != "complete":
        parts.append(run.status)
    return "; ".join([*parts, *map(cause_title, run.causes), *run.lines])


def skipped_text(history: History) -> str:
    skipped = history["skipped"]
    counts = {
        "unreadable": skipped["unreadable"],
        "not whyidle's": skipped["foreign"],
        "already counted": skipped["copies"],
        "of traces, logs or watching": skipped["not_jobs"],
        "before --since": skipped["earlier"],
    }
    return "; ".join(f"{how_many:,} {why}" for why, how_many in counts.items() if how_many)


def render_history(history: History, style: Style) -> str:
    lines = [f"whyidle: {scope_text(history)}.", *paragraph("", headline(history))]
    lines += paragraph("", price_and_mfu_text(history))
    groups = history["groups"]
    if groups:
        lines += ["", *_table_lines(group_table(groups[:MAX_ROWS], history["by"]))]
        lines += _more(len(groups) - MAX_ROWS)
    if history["fixes"]:
        lines += ["", "Fix first:"]
    for place, remedy in enumerate(history["fixes"], 1):
        lines += paragraph(f"{place}. ", remedy_title(remedy))
        lines += paragraph("   Gain: ", remedy_gain(remedy))
        lines += paragraph("   Fix:  ", remedy["fix"])
        lines.append(f"   See:  {_path_text(remedy['run'])}")
    for regression in history["regressions"][:MAX_REGRESSIONS]:
        title = paragraph("", f"REGRESSION: {regression_headline(regression)}")
        lines += ["", *style.paint_first(title, "REGRESSION", "critical")]
        lines.append(f"   Run:     {_path_text(regression['run'])}")
        for label, text in regression_notes(regression):
            lines += paragraph(f"   {label + ':':<9}", text)
    lines += _more(len(history["regressions"]) - MAX_REGRESSIONS)
    if skipped_text(history):
        lines += ["", *paragraph("Skipped: ", f"{skipped_text(history)}.")]
        lines += [f"   {printable(why)}" for why in history["unreadable"][:MAX_UNREADABLE]]
    return "\n".join(lines) + "\n"


def _more(how_many: int) -> list[str]:
    if how_many > 0:
        return [f"The JSON and the web page have {how_many:,} more."]
    return []


def _path_text(path: str) -> str:
    """Return a path on one line, so that it can be copied, and relative where that is shorter."""
    return printable(min(path, os.path.relpath(path), key=len))


def _table_lines(rows: list[list[str]]) -> list[str]:
    keys = [printable(row[0]) for row in rows]
    widths = [2 + max(map(len, column)) for column in list(zip(*rows, strict=True))[1:]]
    key_width = min(max(map(len, keys)), max(WIDTH - sum(widths), MIN_KEY_WIDTH))
    lines = []
    for key, row in zip(keys, rows, strict=True):
        if len(key) > key_width:  # A path's end says most.
            key = "..." + key[3 - key_width :]
        lines.append(key.ljust(key_width) + "".join(map(str.rjust, row[1:], widths)))
    return lines
