"""Whether the two sides did the same training."""

from __future__ import annotations

import math
import signal
from statistics import fmean

import numpy as np

from whyidle.model.summary import Report
from whyidle.report.throughput import rank_count

FEWEST_POINTS, PARTS = 6, 3
# Curves part if their means differ by this share of the loss, and by so many standard errors.
LOSS_SHARE, STANDARD_ERRORS = 0.05, 4
# A mean over an epoch's short last batch moves the batch size by less.
BATCH_SHARE = 0.1


def _losses(report: Report) -> dict[int, float | None]:
    progress = report.get("progress")
    return dict(zip(progress["loss_passes"], progress["losses"], strict=False)) if progress else {}


def faults(reports: list[Report]) -> list[str]:
    found = [f"did not finish ({each['status']})" for each in reports if _has_stopped(each)]
    found += ["had a NaN or infinite loss" for each in reports if None in _losses(each).values()]
    found += ["had failed requests" for each in reports if each["verdict"]["kind"] == "FAILING"]
    return list(dict.fromkeys(found))


def _has_stopped(report: Report) -> bool:
    return report["status"] in ("failed", "killed") and not was_interrupted(report)


def was_interrupted(report: Report) -> bool:
    """By Ctrl+C, while all was well. The steps before that are as good as any."""
    job = report["job"]
    by_ctrl_c = job["signal"] == "SIGINT" or job["exit_code"] == 128 + signal.SIGINT
    return by_ctrl_c and report["verdict"]["kind"] not in ("HANG", "RANK_DIED")


def _batch(report: Report) -> float:
    steps = report["steps"]
    return (steps["samples_per_s"] or 0) * (steps["time_ms"]["mean"] or 0) * rank_count(report)


def losses_agree(
    before: list[Report], after: list[Report], are_scaled_alike: bool = False
) -> tuple[bool | None, str | None]:
    """And what to tell the user, if anything."""
    everything = [*before, *after]
    is_scaled = any((its := each.get("progress")) and its["is_scaled"] for each in everything)
    if is_scaled and not are_scaled_alike:
        return None, "The loss curves were not compared: a GradScaler scales them."
    curves = [{at: v for at, v in _losses(each).items() if v is not None} for each in everything]
    shared = sorted(set.intersection(*map(set, curves)))
    if len(shared) < FEWEST_POINTS:
        return None, "The loss curves were not compared: too few losses were recorded."
    batches = list(map(_batch, everything))
    if max(batches) > (1 + BATCH_SHARE) * min(batches):
        return None, "The loss curves were not compared: the batch size differs. Check the quality."
    table = np.clip([[curve[at] for at in shared] for curve in curves], -1e100, 1e100)
    first, second = table[: len(before)].mean(axis=0), table[len(before) :].mean(axis=0)
    for rows in np.array_split(np.arange(len(shared)), PARTS):
        gaps = second[rows] - first[rows]
        error = float(gaps.std(ddof=1)) / math.sqrt(len(rows))
        least = max(LOSS_SHARE * float(np.abs(first[rows]).mean()), STANDARD_ERRORS * error)
        if abs(fmean(gaps)) > least:
            return False, (
                f"The loss curves differ: {fmean(first[rows]):.4g} before and "
                f"{fmean(second[rows]):.4g} after, over backward passes {shared[rows[0]]:,} to "
                f"{shared[rows[-1]]:,}. Fix the seed, or check that the change is sound."
            )
    return True, None
