"""Picks the model calls that could be a policy acting, by their number and their size alone."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.arrays import latest, upcoming
from whyidle.analysis.steps.step_ends import MODEL, StepEnds, main_model_calls
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.timeline import Timeline

# Policies. An update may call one model thrice on the same batch, as for a triplet loss.
MIN_REPEATS = 4
# A call on the present states has at most this share of the rows of the update that follows.
SMALL_ROWS_SHARE = 0.25


class ModelCalls:
    """The calls of models with weights, as arrays with a row for each call."""

    def __init__(self, timeline: Timeline, step_ends: StepEnds) -> None:
        self.at = np.flatnonzero(main_model_calls(timeline) & timeline.begins(*MODEL))
        self.weights = timeline.weights(self.at)  # How many calls each stands for.
        self.key = timeline.key[self.at]
        self.rows = timeline.size[self.at]
        self.grad = timeline.has(marks.GRAD)[self.at]
        self.eval_mode = timeline.has(marks.EVAL_MODE)[self.at]
        self.follows_graph_work = timeline.has(marks.GRAPH_GREW)[self.at]
        self.step = np.searchsorted(step_ends.at, self.at)
        self.trained = np.isin(self.key, np.unique(self.key[self.grad]))
        ends = np.append(np.flatnonzero(timeline.ends(*MODEL)), len(timeline) - 1)
        self.ends_at = ends[np.searchsorted(ends, self.at)]
        self.elements = timeline.size[self.ends_at]
        self.rows[self._bare_vectors()] = 1

        fetch = timeline.begins(marks.INPUT)
        breaks = fetch | timeline.about(marks.BACKWARD, marks.OPTIMIZER)
        self.work = breaks | timeline.about(marks.INPUT)  # The marks of anything but host work.
        self.work[self.at] = True
        # Calls with no fetch, backward or update between them have the same number here.
        self.stretch = np.searchsorted(np.flatnonzero(breaks), self.at)
        self.between_fetches = (latest(breaks, fetch) & upcoming(breaks, fetch))[self.at]
        self.generating = inside_generate(timeline)[self.at]
        self.repeated = np.bincount(self.stretch)[self.stretch] >= MIN_REPEATS
        alike = (each[self.repeated] for each in (self.stretch, self.key, self.grad, self.rows))
        self.repeated[self.repeated] = _count_alike(*alike) >= MIN_REPEATS
        update_rows = np.zeros(len(step_ends.at) + 1, dtype=np.int64)
        np.maximum.at(update_rows, self.step[self.grad], self.rows[self.grad])
        update_rows[-1] = update_rows[-2]  # The run may end in a rollout.
        self.small = self.rows <= SMALL_ROWS_SHARE * update_rows[self.step]
        self.small &= (self.rows > 0) & ~self.between_fetches

    def _bare_vectors(self) -> Mask:
        """Return the calls on a vector that is as long as a row of the same model's batches."""
        found = np.zeros(len(self.at), dtype=bool)
        is_flat = (self.rows > 1) & (self.elements == self.rows)
        is_a_batch = (self.rows > 0) & (self.elements > self.rows)
        for key in np.intersect1d(self.key[is_flat], self.key[is_a_batch]):
            batches = is_a_batch & (self.key == key)
            features = self.elements[batches] // self.rows[batches]
            found |= is_flat & (self.key == key) & np.isin(self.rows, features)
        return found

    @property
    def may_act(self) -> Mask:
        candidates: Mask = self.repeated | self.small | self.generating
        return candidates

    def count(self, chosen: Mask) -> int:
        return int(self.weights[chosen].sum())

    def up_to_the_next_work(self, chosen: Mask) -> Mask:
        """Return the segments of the chosen calls, and the host's work that follows each."""
        begins = np.zeros(len(self.work), dtype=bool)
        begins[self.at[chosen]] = True
        return latest(self.work, begins)

    def inputs_grow(self, chosen: Mask) -> bool:
        """Return whether the input mostly grows from call to call, as in decoding with no cache."""
        of_one_model = chosen & (self.key == self.key[chosen][0])
        growth = np.diff(self.elements[of_one_model])
        return bool(np.count_nonzero(growth > 0) * 3 > 2 * len(growth))


def inside_generate(timeline: Timeline) -> Mask:
    """Return the segments in a call of transformers' generate()."""
    moments = timeline.about(marks.INSTANT)
    begins = moments & (timeline.key == marks.GENERATING)
    ends = (moments & (timeline.key == marks.GENERATED)) | timeline.about(marks.BACKWARD)
    return latest(begins | ends, begins)


def _count_alike(*columns: Ints | Mask) -> Ints:
    """Return, for each row, how many rows have the same value in every column."""
    order = np.lexsort(columns)
    differs = np.zeros(len(order), dtype=bool)
    for column in columns:
        differs[1:] |= column[order][1:] != column[order][:-1]
    group = np.cumsum(differs)
    counts = np.empty(len(order), dtype=np.int64)
    counts[order] = np.bincount(group)[group]
    return counts
