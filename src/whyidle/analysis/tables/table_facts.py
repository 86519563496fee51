"""What a job's tables show together: which are of one profile, and which profile to judge."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from whyidle.analysis.tables.from_lightning import measure_lightning
from whyidle.analysis.tables.from_nsys import measure_nsys
from whyidle.analysis.tables.from_torch import measure_torch
from whyidle.analysis.tables.totals import TableTotals, device_us, host_us
from whyidle.model.claims import Baseline
from whyidle.model.table import Row, Section, Table, Tool

_MEASURES = {
    Tool.TORCH: measure_torch,
    Tool.NSYS: measure_nsys,
    Tool.SIMPLE: measure_lightning,
    Tool.ADVANCED: measure_lightning,
}


@dataclass(frozen=True)
class TableFacts:
    """The profile that is judged, out of so many."""

    judged: TableTotals
    profile_count: int

    @property
    def baseline(self) -> Baseline:
        """Return the mean step or, if the table counts no steps, all of its time."""
        totals = self.judged
        return Baseline(self.ms(totals.whole_us), is_a_step=totals.step_count > 0)

    def ms(self, total_us: float) -> float:
        """Return one of the table's totals in the unit of `baseline`."""
        return total_us / 1000 / max(self.judged.step_count, 1)


def measure_tables(tables: list[Table]) -> TableFacts:
    profiles = [_MEASURES[table.tool](table) for table in _profiles(tables)]
    most = max(map(_evidence, profiles))
    latest = {
        (each.table.file, each.table.source): each for each in profiles if _evidence(each) == most
    }
    # Of several ranks, the others wait for the one that waits longest for data.
    judged = max(latest.values(), key=lambda each: each.input_us / (each.whole_us or 1))
    return TableFacts(judged, len(profiles))


def _evidence(totals: TableTotals) -> tuple[bool, ...]:
    """Return a key that puts first the profile that can prove most."""
    has_steps = totals.step_count > 0
    is_of_training = totals.table.stage in (None, "FIT")
    return has_steps, bool(totals.work), is_of_training, bool(totals.host_rows)


def _profiles(tables: list[Table]) -> list[Table]:
    """Join nsys's reports on one capture, and one profile's tables that are sorted differently."""
    groups: list[list[Table]] = []
    latest: dict[tuple[Tool, str], list[Table]] = {}
    sections: dict[tuple[Tool, str], set[Section | None]] = {}  # Of each latest group.
    for table in tables:
        key = (table.tool, table.source)
        if key not in latest or not _belongs_to(latest[key][0], sections[key], table):
            latest[key] = []
            sections[key] = set()
            groups.append(latest[key])
        latest[key].append(table)
        sections[key] |= {row.section for row in table.rows} - {Section.OTHERS}
    return list(map(_joined, groups))


def _belongs_to(first: Table, sections: set[Section | None], table: Table) -> bool:
    if table.tool is Tool.NSYS:
        return sections.isdisjoint(row.section for row in table.rows)
    if table.tool is not Tool.TORCH or first.file != table.file or not first.host_us:
        return False
    return (first.host_us, first.device_us) == (table.host_us, table.device_us)


def _joined(group: list[Table]) -> Table:
    if len(group) == 1:
        return group[0]
    if group[0].tool is Tool.NSYS:
        return replace(
            group[0],
            rows=[row for table in group for row in table.rows],
            host_us=sum(table.host_us or 0 for table in group) or None,
            device_us=sum(table.device_us or device_us(*table.rows) for table in group) or None,
        )
    # One table may list a name by shape, and another whole.
    by_name: dict[tuple[str, bool], list[list[Row]]] = defaultdict(list)
    # The first events of `prof.events().table()` are no totals.
    averaged = [table for table in group if any(row.calls != 1 for row in table.rows)] or group
    for table in averaged:
        own = defaultdict(list)
        for row in table.rows:
            own[row.name, bool(host_us(row))].append(row)
        for key, rows in own.items():
            by_name[key].append(rows)
    longest = (max(listings, key=_time_us) for listings in by_name.values())
    return replace(averaged[0], rows=[row for rows in longest if _time_us(rows) for row in rows])


def _time_us(rows: list[Row]) -> float:
    return host_us(*rows) + device_us(*rows)
