"""Relates the steps that were cut from an excerpt of a long timeline to all the steps of the run.

A row is a step as it was cut. One that holds a seam, and each step that was left out, takes the
figures of its stand-in's row, and keeps its own length.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whyidle.analysis.arrays import in_pieces, thinned
from whyidle.analysis.steps.step_ends import StepEnds
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.timeline import Excerpt, Timeline

MAX_FITTED_STEPS = 4096
USUAL_LENGTH_RATIO = 2  # A policy: a step that is longer than this many median ones holds a pause.
MAX_MISPLACED_SHARE = 0.01  # A policy: of a run's time, this much may go to a neighbouring step.


def has_its_steps(timeline: Timeline, step_ends: StepEnds) -> bool:
    """Return whether the reader's steps are the analysis's, wherever it left some out."""
    excerpt = timeline.excerpt
    if excerpt is None:
        return True
    generates = timeline.about(marks.INSTANT) & (timeline.key == marks.GENERATING)
    if generates.any() and not excerpt.moments and not timeline.about(marks.BACKWARD).any():
        return False  # Its requests are counted and timed one by one.
    at = np.flatnonzero(timeline.begins(marks.STEP))
    if not len(at):
        at = step_ends.at
    # A step that stands only for itself may be of any kind.
    uses = np.bincount(excerpt.stand_in, minlength=len(excerpt.stand_in))
    checked = np.flatnonzero(uses[excerpt.numbers] != 1)
    counts = np.diff(np.searchsorted(at, excerpt.anchors))
    return bool((counts[checked] == 1).all() and (counts[checked - 1] == 1).all())


def has_its_edges(timeline: Timeline, edges: Ints) -> bool:
    """Return whether the steps that stand for others begin and end where the reader took them to.

    The reader cannot tell a rollout, which belongs to the step after it, from a validation pass.
    """
    excerpt = timeline.excerpt
    if excerpt is None:
        return True
    others = np.bincount(excerpt.stand_in, minlength=len(excerpt.stand_in))[excerpt.numbers] - 1
    rows = (np.searchsorted(edges, excerpt.anchors, "right") - 1).clip(0, len(edges) - 2)
    errors_us = np.diff(timeline.host_us[edges])[rows] - np.diff(excerpt.edges_us)[excerpt.numbers]
    misplaced_us = (others.clip(0) * np.abs(errors_us)).sum()
    return bool(misplaced_us <= MAX_MISPLACED_SHARE * np.ptp(excerpt.edges_us))


class _Gap(NamedTuple):
    """The steps that were left out at one seam, with the two that lie next to it."""

    row_before: int
    steps: slice
    scanned: slice  # The same steps, as the reader numbers them.


class StandIns:
    """Which row each of the run's steps takes its figures from."""

    def __init__(self, excerpt: Excerpt, edges: Ints) -> None:
        self._excerpt = excerpt
        kept_rows = np.searchsorted(edges, excerpt.anchors, "right") - 1
        skipped = np.diff(excerpt.numbers) - 1
        # The step that each row is.
        self.steps = np.arange(len(edges))
        self.steps += np.append(0, np.cumsum(skipped))[
            (np.searchsorted(kept_rows, self.steps, "right") - 1).clip(0)
        ]
        self._step_offsets = self.steps[kept_rows.clip(0)] - excerpt.numbers  # By kept step.
        self._gaps = [
            _Gap(
                kept_rows[kept],
                slice(self.steps[kept_rows[kept]], self.steps[kept_rows[kept + 1]] + 1),
                slice(excerpt.numbers[kept], excerpt.numbers[kept + 1] + 1),
            )
            for kept in np.flatnonzero(skipped)
        ]
        row_of_kept = np.zeros(len(excerpt.stand_in), np.int32)
        row_of_kept[excerpt.numbers] = kept_rows
        self.rows = np.empty(self.steps[-1], np.int32)
        self.rows[self.steps[:-1]] = np.arange(len(edges) - 1)
        for gap in self._gaps:
            self.rows[gap.steps] = row_of_kept[excerpt.stand_in[gap.scanned]]
        # For each row, how many steps it stands for in a draw that all ranks share, or 0.
        self.draw_weights = np.zeros(len(edges), np.int32)
        self.draw_weights[kept_rows.clip(0)] = excerpt.draw_weights
        self.are_evenly_drawn = np.zeros(len(edges), dtype=bool)
        self.are_evenly_drawn[kept_rows.clip(0)] = excerpt.are_evenly_drawn

    def edges_us(self, rows_edges_us: Ints) -> Ints:
        """Return when each step begins, and when the last ends, on the host's clock."""
        edges_us = np.empty(len(self.rows) + 1, np.int64)
        edges_us[self.steps] = rows_edges_us
        for gap in self._gaps:
            edges_us[gap.steps] = self._excerpt.edges_us[gap.scanned]
        return np.maximum.accumulate(edges_us, out=edges_us)

    def phases_us(self, rows_us: Floats) -> Floats:
        """Return every step's phases: its row's, changed so that they add up to its own length.

        The difference goes to the phases that vary with a step's length, as far as they allow.
        """
        row_us = np.maximum(rows_us.sum(axis=1), 1)
        flexible_us = np.minimum(rows_us, _varying_shares(rows_us, self.rows) * row_us[:, None] / 4)
        room_us = np.maximum(flexible_us.sum(axis=1), 1e-9)
        columns = [
            (phase, rows_us[:, phase].copy(), flexible_us[:, phase].copy())
            for phase in np.flatnonzero(rows_us.any(axis=0))
        ]
        step_us = self._lengths_us(row_us)
        # This is a long run's largest array. Sums over it must be made in 64 bits.
        phases_us: NDArray[Any] = np.zeros((len(self.rows), rows_us.shape[1]), np.float32, "F")
        for piece in in_pieces(len(self.rows)):
            rows = self.rows[piece].astype(np.intp)
            change = ((step_us[piece] - row_us[rows]) / room_us[rows]).clip(-1, 1)
            # Whatever is left goes to all phases alike.
            stretch = step_us[piece] / np.maximum(row_us[rows] + change * room_us[rows], 1)
            for phase, own_us, its_flexible_us in columns:
                phases_us[piece, phase] = (own_us[rows] + change * its_flexible_us[rows]) * stretch
        return phases_us

    def time_factors(self, rows_us: Floats, phases_us: Floats, timed: Mask) -> Floats:
        """Return, by row and phase, how much longer its timed steps are than the row itself."""
        counts = np.bincount(self.rows, timed, len(rows_us))
        factors = np.ones_like(rows_us)
        for phase in np.flatnonzero(rows_us.any(axis=0)):
            totals_us = np.bincount(self.rows, phases_us[:, phase] * timed, len(rows_us))
            unscaled_us = counts * rows_us[:, phase]
            np.divide(totals_us, unscaled_us, out=factors[:, phase], where=unscaled_us > 0)
        return factors

    def _lengths_us(self, row_us: Floats) -> Floats:
        """Return each step's length. The reader has the host's, and the rows may be a device's."""
        edges_us = self._excerpt.edges_us
        step_us = row_us[self.rows]
        for before, steps, scanned in self._gaps:
            stand_in = self._excerpt.stand_in[scanned]
            host_us = np.diff(edges_us[scanned.start : scanned.stop + 1])
            host_us -= edges_us[stand_in + 1] - edges_us[stand_in]
            own_us = np.maximum(step_us[steps] + host_us, 1)
            # The two rows around a seam hold all the time that was left out there.
            step_us[steps] = own_us * (row_us[before : before + 2].sum() / own_us.sum())
        return step_us

    def move_to_their_steps(self, steps_of_samples: Ints) -> None:
        """Correct the steps of the stack samples that refer to a stand-in's marks."""
        scanned = self._excerpt.sample_steps
        moved = scanned[scanned >= 0]
        kept = np.searchsorted(self._excerpt.numbers, moved, "right") - 1
        steps_of_samples[scanned >= 0] = moved + self._step_offsets[kept]


def _varying_shares(rows_us: Floats, rows: Ints) -> Floats:
    """Return each phase's share of the differences in length among usual steps."""
    steps_us = rows_us[thinned(rows, MAX_FITTED_STEPS)]
    lengths_us = steps_us.sum(axis=1)
    steps_us = steps_us[lengths_us <= USUAL_LENGTH_RATIO * np.median(lengths_us)]
    deviations_us = steps_us - steps_us.mean(axis=0)
    covariances = (deviations_us * deviations_us.sum(axis=1)[:, None]).sum(axis=0).clip(min=0)
    shares: Floats = covariances / max(covariances.sum(), 1e-9)
    return shares
