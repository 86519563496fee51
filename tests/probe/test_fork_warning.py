"""fork() warns of the job's own threads, and not of the probe's."""

import sys

import pytest

JOB = """
    import os, sys, threading, warnings
    from whyidle.probe import hidden_thread

    fork = os.fork
    if sys.version_info < (3, 12):
        hidden_thread.watch_forks()
        def fork():
            pid = os.fork()
            if pid and len(os.listdir("/proc/self/task")) > 1:
                warnings.warn("This process (pid=1) is multi-threaded", DeprecationWarning)
            return pid

    def count_warnings():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            filters = warnings.filters[:]
            if not fork():
                os._exit(warnings.filters != filters)
            assert os.wait()[1] == 0
            warnings.warn("Another.", DeprecationWarning)
        print(len(caught) - 1)

    never = threading.Event()
    hidden_thread.start_hidden_thread(never.wait)
    count_warnings()
    count_warnings()
    threading.Thread(target=never.wait, daemon=True).start()
    count_warnings()
"""


@pytest.mark.cold
def test_only_the_job_s_own_thread_makes_a_fork_warn(project):
    project.write(JOB)
    result = project.call(sys.executable, "train.py")
    assert result.stdout.split() == ["0", "0", "1"], result.stderr
