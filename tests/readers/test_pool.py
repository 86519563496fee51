"""The readers' pool gives what one process would, whatever happens to its processes."""

import multiprocessing
import os
import signal
import threading
from unittest import mock

import pytest
from support.cores import with_a_quota_of

import whyidle
from whyidle import pipeline
from whyidle.errors import UnreadableError
from whyidle.readers import pool

ITEMS = range(32)


@pytest.fixture(autouse=True)
def as_in_the_command():
    before = multiprocessing.active_children()
    with with_a_quota_of(1.5):
        yield
    assert set(multiprocessing.active_children()) <= set(before)


def test_a_quota_bounds_the_pool():
    pids = set(pool.in_parallel(lambda _: os.getpid(), ITEMS))
    assert 1 <= len(pids) <= 2 and os.getpid() not in pids
    for quota_cores, size in ((0.5, 1), (1, 1), (None, pool.MAX_POOL_PROCESSES)):
        with with_a_quota_of(quota_cores):
            assert pool.pool_size() == size


@pytest.mark.parametrize("within_a_message", [False, True])
def test_a_process_that_is_killed_costs_only_time(within_a_message):
    def die(connection=None, *_):
        if connection:
            os.write(connection.fileno(), b"\0\1\0\0 and no more")
        os.kill(os.getpid(), signal.SIGKILL)

    def double(item):
        if item == 5 and multiprocessing.parent_process():
            if not within_a_message:
                die()
            multiprocessing.connection.Connection._send_bytes = die
        return 2 * item

    assert pool.in_parallel(double, ITEMS) == [2 * item for item in ITEMS]


def test_where_no_process_can_start_the_parent_does_the_work():
    with mock.patch("os.fork", side_effect=BlockingIOError):
        assert set(pool.in_parallel(lambda _: os.getpid(), ITEMS)) == {os.getpid()}


def test_an_error_is_raised_once_and_in_the_parent(capfd):
    def refuse(item):
        if item == 9:
            raise UnreadableError("nine")

    with pytest.raises(UnreadableError, match="nine"):
        pool.in_parallel(refuse, ITEMS)
    assert capfd.readouterr() == ("", "")


def test_ctrl_c_does_not_wait_for_tasks():
    def tasks():
        yield 0
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(pool.try_in_a_pool(lambda _: signal.pause(), tasks(), 2))


def test_load_does_not_fork_a_program_that_has_threads():
    def refuse(_):
        raise UnreadableError(f"a pool of {pool.pool_size()}")

    done = threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    with mock.patch.object(pipeline, "diagnose_paths", refuse):
        with pytest.raises(ValueError, match="a pool of 1"):
            whyidle.load("run")
        done.set()
    assert pool.pool_size() == 2
