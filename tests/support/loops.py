"""Writes the journals of made-up long jobs that are no plain loop over a loader."""

import numpy as np

from support.cluster import SAMPLE_US, START_UNIX_S, Cluster, _code, _sample_times_us
from whyidle import journal
from whyidle.journal import marks

ROWS_AT_ONCE = 1 << 14
HANDOFF_US = 400
WATCHED_WORKERS, WATCHED_FIRST_PASSES = 4, 16
_MODEL, _OPTIMIZER, _ENVIRONMENT = 1, 2, 3
# Each stack's innermost function, with its module. Its key is its place here, and its line too.
_STACKS = ["<module>", "forward torch.nn", "sleep time", "step gymnasium.core", "reward", "decode"]
_LOOP, _IN_THE_MODEL, _ASLEEP, _STEPPING, _REWARDING, _DECODING = range(1, len(_STACKS) + 1)


def _write(path, notes, tables, **header):
    writer = journal.Writer(str(path), **{"host": "node0", "unix_s": START_UNIX_S, **header})
    writer.append(b"".join(notes))
    for kind, rows in tables.items():
        for start in range(0, len(rows), ROWS_AT_ONCE):
            cells = np.ascontiguousarray(rows[start : start + ROWS_AT_ONCE], np.int64).tobytes()
            writer.append(journal.table(kind, 1, start * (kind == journal.MARKS), cells))
    writer.append(journal.note("exit", unix_s=START_UNIX_S))
    writer.close()


def _stack_notes(outermost):
    for key, name in enumerate(_STACKS, 1):
        function, _, module = name.partition(" ")
        yield journal.note("frame", key=key, function=function, file="train.py", line=key)
        inner = [key + 100] * bool(module)
        yield journal.note("frame", key=key + 100, function=function, module=module)
        yield journal.note("stack", key=key, frames=[*outermost, key, *inner])


def _sample_times(first_us, last_us):
    at_us = first_us + _sample_times_us(int(last_us - first_us), SAMPLE_US)
    elapsed_us = np.diff(at_us, prepend=at_us[0] - SAMPLE_US)
    return at_us - (np.random.default_rng(0).random(len(at_us)) * elapsed_us).astype(
        int
    ), elapsed_us


def write_loop(folder, segments):
    """`segments` has rows of code, key, size, microseconds, stack, and the device's lag."""
    segments = np.concatenate(segments)
    code, _, _, length_us, stack, lag_us = segments.T
    host_us = 1_000_000 + np.cumsum(length_us) - length_us
    at_us, elapsed_us = _sample_times(host_us[0] + SAMPLE_US, host_us[-1])
    mark = np.searchsorted(host_us, at_us, "right") - 1
    state = np.where(stack[mark] == _ASLEEP, marks.BLOCKED, marks.IN_NATIVE_CODE)
    timed = np.flatnonzero((code & marks.END > 0) | (code == _code(marks.INSTANT, activity=0)))
    tables = {
        journal.MARKS: np.column_stack([host_us, segments[:, :3]]),
        journal.DEVICE_TIMES: np.column_stack([timed, (host_us + lag_us)[timed], 0 * timed]),
        journal.SAMPLES: np.column_stack([at_us, mark, stack[mark], state, elapsed_us, 0 * mark]),
    }
    notes = [
        journal.note("identity", device="cuda:0"),
        journal.note("span", key=_ENVIRONMENT, title="environment"),
        journal.note("line", key=_LOOP, title=f"train.py:{_LOOP}"),
        *_stack_notes([]),
    ]
    (folder / journal.FOLDER).mkdir(parents=True, exist_ok=True)
    _write(folder / journal.FOLDER / f"0{journal.SUFFIX}", notes, tables, pid=1000, clock_us=0)


def _mark(subject, flags=0, key=0, size=0, us=20, stack=_LOOP, lag_us=0):
    activity = marks.OTHER if subject > marks.CLIP else None
    return [_code(subject, flags, activity), key, size, us, stack, lag_us]


def _call(us, rows, flags=0, lag_us=0):
    flags |= marks.WEIGHTS
    return [
        _mark(marks.FORWARD, flags, _MODEL, rows, us, _IN_THE_MODEL),
        _mark(marks.FORWARD, flags | marks.END, _MODEL, 8 * rows, us // 20, lag_us=lag_us),
    ]


def _update(us, rows):
    return np.array(
        [
            *_call(us // 3, rows, marks.GRAD),
            _mark(marks.BACKWARD, marks.GRAD, us=us // 2, stack=_IN_THE_MODEL),
            _mark(marks.BACKWARD, marks.GRAD | marks.END),
            _mark(marks.OPTIMIZER, 0, _OPTIMIZER, us=us // 6),
            _mark(marks.OPTIMIZER, marks.END, _OPTIMIZER),
        ]
    )


def _generate(random, tokens, then_us, then_stack):
    """A token takes about 30 ms, and the device is still reading the prompt at the first."""
    count = max(int(tokens * random.lognormal(-0.18, 0.6)), 2)
    prompt = int(random.integers(20, 2000))
    sync = [_mark(marks.SYNC, 0, _LOOP, us=500), _mark(marks.SYNC, marks.END, _LOOP)]
    first = [
        _mark(marks.INSTANT, 0, marks.GENERATING, _LOOP),
        _mark(marks.INSTANT, 0, marks.PROMPT, prompt),
        *_call(28_000, 1, lag_us=100 * prompt),
        _mark(marks.INSTANT, 0, marks.FIRST_TOKEN, lag_us=100 * prompt),
        _mark(marks.SYNC, 0, _LOOP, us=100 * prompt + 500),
        sync[1],
    ]
    later = np.tile([*_call(int(random.normal(28_000, 1000)), 1), *sync], (count - 1, 1))
    last = [
        _mark(marks.INSTANT, 0, marks.SEQUENCES, 1),
        _mark(marks.INSTANT, 0, marks.GENERATED, count, int(then_us), then_stack),
    ]
    return np.concatenate([first, later, last])


def requests(count, tokens, idle_s):
    """Calls of generate(), with a wait for the next request after each. Both vary widely."""
    random = np.random.default_rng(0)
    return [
        _generate(random, tokens, random.exponential(idle_s * 1e6), _ASLEEP) for _ in range(count)
    ]


def completions(count, tokens, reward_s):
    """As in GRPO: generate(), a reward and one update."""
    random = np.random.default_rng(0)
    steps = (
        (
            _generate(random, tokens, random.uniform(0.5e6, 1.5e6) * reward_s, _REWARDING),
            _update(10**6, 8),
        )
        for _ in range(count)
    )
    return [part for step in steps for part in step]


def rollouts(count, actions, updates, environment_ms):
    """As in PPO: many steps of an environment, and then many updates."""
    random = np.random.default_rng(0)
    parts = []
    for _ in range(count):
        us = int(1000 * environment_ms * random.uniform(0.8, 1.2))
        action = [
            *_call(400, 1),
            _mark(marks.SPAN, 0, _ENVIRONMENT, _LOOP, us, _STEPPING),
            _mark(marks.SPAN, marks.END, _ENVIRONMENT),
        ]
        parts += [np.tile(action, (actions, 1)), np.tile(_update(4000, 64), (updates, 1))]
    return parts


class ClusterWithWorkers(Cluster):
    """Each batch is ready just before it is given. `storage_share` is by step."""

    def __init__(self, ranks, steps, epoch_steps, workers=4, is_persistent=True):
        super().__init__(ranks, steps)
        self.epoch_steps, self.workers, self.is_persistent = epoch_steps, workers, is_persistent
        self.storage_share = np.full(steps, 0.1)
        self._keys = 100 + np.arange(steps) // epoch_steps

    def _marks(self, rank, host_us):
        rows = super()._marks(rank, host_us).reshape(self.steps, -1, 4)
        firsts = rows[:: self.epoch_steps]
        rows[:, :2, 2] = self._keys[:, None]
        firsts[:, 2:4, 1:] = firsts[:, :2, 1:]  # It has no copy, which makes room for the opening.
        firsts[:, :2, 1] |= marks.OPENING
        return rows.reshape(-1, 4)

    def _more_notes(self, folder, rank, host_us):
        """Write the rank's workers, and return its notes on them."""
        given_us = host_us.reshape(self.steps, -1)[:, 1]
        place = np.arange(self.steps) % self.epoch_steps
        lives = (self._keys - 100) * (not self.is_persistent)
        first_pids = 10_000 + (lives * self.ranks + rank) * self.workers
        watched = range(min(self.workers, WATCHED_WORKERS))
        for life in np.unique(lives).tolist():
            if life < WATCHED_FIRST_PASSES or (life + 1).bit_count() == 1:
                for worker in watched:
                    steps = np.flatnonzero((lives == life) & (place % self.workers == worker))
                    pid = int(first_pids[steps[0]]) + worker
                    self._write_worker(folder, pid, steps, given_us)
        settings = {
            "where": "train.py:38",
            "workers": self.workers,
            "persistent": self.is_persistent,
        }
        return b"".join(
            journal.note("loader", key=key, **settings)
            + journal.note("workers", key=key, pids=[pid + worker for worker in watched])
            for key, pid in np.column_stack([self._keys, first_pids])[place == 0].tolist()
        )

    def _write_worker(self, folder, pid, steps, given_us):
        index = steps % self.epoch_steps // self.workers
        ready_us = given_us[steps] - HANDOFF_US
        wall_us = np.diff(ready_us, prepend=0) - 100
        wall_us[index == 0] = 1000
        cpu_us = (wall_us * (1 - self.storage_share[steps])).astype(int)
        zeros = 0 * index
        fetches = [ready_us - wall_us, zeros - 1, index, wall_us, cpu_us, *[zeros] * 4]
        at_us, elapsed_us = _sample_times(fetches[0][0], ready_us[-1] + 1)
        chances = self.storage_share[steps[np.searchsorted(ready_us, at_us)]]
        is_blocked = np.random.default_rng(pid).random(len(at_us)) < chances
        stack = np.where(is_blocked, _ASLEEP, _DECODING)
        state = np.where(is_blocked, marks.BLOCKED, marks.IN_PYTHON)
        samples = [at_us, 0 * at_us - 1, stack, state, elapsed_us, 0 * at_us]
        notes = [
            journal.note("is_worker"),
            journal.note("frame", key=99, function=marks.FETCH_BOUNDARY),
            *_stack_notes([99]),
        ]
        tables = {
            journal.FETCHES: np.column_stack(fetches),
            journal.SAMPLES: np.column_stack(samples),
        }
        began_us = int(fetches[0][0])
        header = {"pid": pid, "clock_us": began_us, "unix_s": START_UNIX_S + began_us / 1e6}
        _write(folder / f"{pid}{journal.SUFFIX}", notes, tables, **header)
