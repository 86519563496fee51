"""SLOW_START: the samples of start-up, what they are taken for, and when that matters."""

import sys
from dataclasses import replace

import pytest
from support.jobs import PRELUDE

from whyidle.analysis.startup.activities import Activity, activity_of
from whyidle.model.gaps import Gap, GapId
from whyidle.model.stack import Frame
from whyidle.pipeline import diagnose_run
from whyidle.readers.run.folder import read_run
from whyidle.rules import slow_start

LOOP = """
    optimizer = sgd()
    for step in range(5):
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
"""


def user(function, line=1, file="train.py", uses=()):
    return Frame(function, file=file, line=line, uses=frozenset(uses))


def library(module, function="work"):
    return Frame(function, module)


MAIN = user("<module>", 9)
TORCH = (user("<module>", 1), library("torch", "<module>"))
DATA = (MAIN, user("tokenize_corpus", 5))
TRACING = (MAIN, library("torch._dynamo.symbolic_convert"))
CODE_GENERATION = (*TRACING, library("torch._inductor.graph"))


def start_with(run, *periods):
    """Return the run with a start-up made of these stacks and their seconds."""
    (process,) = run.processes
    first_unix_s = process.unix_s(process.timelines[0].host_us[0])
    at_unix_s = started_unix_s = first_unix_s - sum(time_s for _, time_s in periods)
    notes = []
    for stack, time_s in periods:
        notes.append(
            {"stack": stack, "began_unix_s": at_unix_s, "ended_unix_s": at_unix_s + time_s}
        )
        at_unix_s += time_s
    process = replace(
        process,
        started_unix_s=started_unix_s,
        import_torch_s=sum(time_s for stack, time_s in periods if stack is TORCH),
        notes=lambda name: notes * (name == "startup"),
    )
    return replace(
        run,
        processes=[process],
        status="complete",
        started_unix_s=started_unix_s,
        ended_unix_s=process.unix_s(process.timelines[0].host_us[-1]),
    )


def found(run):
    findings = diagnose_run(run).report["findings"]
    return next((each for each in findings if each["kind"] == "SLOW_START"), None)


def leader(run):
    return diagnose_run(run).report["verdict"]["kind"]


def test_it_takes_both_seconds_and_a_share_of_a_whole_job(virtual):
    run = virtual("net = Net(100)\nfor _ in range(20):\n    learn(net, net(torch.ones(4, 8)))").run

    slow = start_with(run, (TORCH, 3), (DATA, 15))
    assert leader(slow) == "SLOW_START"
    finding = found(slow)
    assert (finding["cause"], finding["where"]) == ("data", "train.py:5")
    assert finding["speedup"] == pytest.approx(20 / 5, rel=0.02)
    assert finding["lost_ms_per_step"] is None
    assert "whole job" in finding["evidence"]
    assert diagnose_run(slow).report["hardware"]["answer"].startswith("Not for start-up.")

    transformers = (MAIN, library("transformers", "<module>"))
    assert not found(start_with(run, (TORCH, 5), (DATA, 4)))
    assert not found(start_with(run, (TORCH, 4), (transformers, 12)))
    assert not found(start_with(run, (TORCH, 30), (transformers, 60)))  # A slow machine.
    assert found(start_with(run, (TORCH, 4), (transformers, 60)))["cause"] == "imports"
    assert found(start_with(run, (TORCH, 90)))["severity"] == "info"
    assert found(replace(slow, ended_unix_s=slow.ended_unix_s + 100))["severity"] == "info"
    assert not found(replace(slow, ended_unix_s=slow.ended_unix_s + 300))

    limited = replace(slow, gaps=[Gap(GapId.REST_OF_JOB, "", "")])
    for cut_short in (limited, replace(slow, status="killed"), replace(slow, status="running")):
        assert (found(cut_short)["severity"], found(cut_short)["speedup"]) == ("info", None)

    # Only what a cache would save of compiling is forecast.
    compiled = found(start_with(run, (TRACING, 8), (CODE_GENERATION, 10)))
    assert compiled["cause"] == "compile"
    assert compiled["speedup"] == pytest.approx(2, rel=0.02)
    traced = found(start_with(run, (TRACING, 18)))
    assert (traced["speedup"], traced["speedup_range"]) == (None, None)


def test_a_constructor_prepares_data_if_its_object_goes_into_a_loader(virtual):
    run = virtual("""
        net = Net(100)
        for x in DataLoader(torch.ones(80, 8), 4):
            learn(net, net(x))
    """).run
    (loader,) = run.processes[0].loaders.values()
    file, _, line = loader.built_at.rpartition(":")
    building = user("Rows.__init__", 5, file)
    unrelated = user("<module>", 2, file)
    callers = {
        unrelated: "user_code",
        replace(unrelated, feeds=frozenset({int(line)})): "data",
        replace(unrelated, line=int(line)): "data",
    }
    for caller, cause in callers.items():
        assert found(start_with(run, ((caller, building), 15)))["cause"] == cause


def test_a_larger_loss_in_the_steps_leads_and_what_they_repeat_is_not_start_up(virtual):
    job = virtual("""
        net = Net(100)
        def collect():
            spend(300)
        for _ in range(30):
            collect()
            learn(net, net(torch.ones(4, 8)))
    """)
    both = start_with(job.run, (DATA, 10.5))
    assert leader(both) != "SLOW_START"
    assert found(both)["severity"] == "warning"
    assert leader(start_with(job.run, (DATA, 100))) == "SLOW_START"
    stacks = job.run.processes[0].timelines[0].samples.stacks.values()
    collecting = next(stack for stack in stacks if stack[-1].function == "collect")
    assert not found(start_with(job.run, (collecting, 100)))


@pytest.mark.parametrize(
    ("stack", "activity"),
    [
        ((MAIN, library("datasets.arrow_dataset")), Activity.PREPARING_DATA),
        ((MAIN, library("datasets", "<module>")), Activity.LIBRARY_IMPORTS),
        (
            (MAIN, library("transformers.modeling_utils", "from_pretrained")),
            Activity.LOADING_WEIGHTS,
        ),
        ((MAIN, library("torch.serialization")), Activity.LOADING_WEIGHTS),
        ((MAIN, user("load_data"), library("torch.serialization")), Activity.READING_DATA),
        ((MAIN, library("torch.utils.data.dataloader")), Activity.FIRST_BATCH),
        ((MAIN, user("evaluate")), Activity.EVALUATING),
        ((MAIN, user("build_retrieval_index")), Activity.OWN_CODE),
        ((MAIN, user("<module>", file="heavy.py")), Activity.OWN_IMPORTS),
        ((MAIN, library("torch.distributed.distributed_c10d")), Activity.WAITING_FOR_RANKS),
    ],
)
def test_what_a_stack_is_taken_for(stack, activity):
    assert activity_of(stack, has_other_ranks=True) is activity


@pytest.fixture
def any_start_matters(monkeypatch):
    """Let a second count, which is all that a test can afford."""
    for activity, advice in slow_start._ADVICE.items():
        if advice.min_s == slow_start.MIN_OWN_S:
            monkeypatch.setitem(slow_start._ADVICE, activity, replace(advice, min_s=0.5))
    monkeypatch.setattr(slow_start, "MIN_OWN_S", 0.5)
    monkeypatch.setattr(slow_start, "MIN_SHARE", 0)


def test_the_rank_that_others_wait_for_is_named_with_its_line(project):
    project.write(
        PRELUDE,
        """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        """,
        LOOP.replace("sgd()", "sgd(model)"),
    )
    project.record("--nproc-per-node", "2", "train.py")
    run = read_run(project.path / "run")
    barrier = (MAIN, library("torch.distributed.distributed_c10d", "barrier"))
    ranks = sorted(filter(lambda each: each.has_marks, run.processes), key=lambda each: each.rank)
    processes = [
        start_with(replace(run, processes=[process]), (stack, 1000)).processes[0]
        for process, stack in zip(ranks, (barrier, DATA), strict=True)
    ]
    finding = found(replace(run, processes=processes, started_unix_s=processes[0].started_unix_s))
    assert (finding["cause"], finding["where"], finding["rank"]) == ("data", "train.py:5", 1)


def test_a_module_that_works_as_it_is_imported_is_named(project, any_start_matters):
    project.write("import time\ntime.sleep(1)", name="heavy.py")
    project.train("import heavy", LOOP)
    finding = found(read_run(project.path / "run"))
    assert (finding["cause"], finding["where"]) == ("imports", "heavy.py:2")


THREADS = """
    import os, sys, threading, time
    def threads():
        return len(os.listdir("/proc/self/task"))
"""


def output_of(project, *parts):
    project.write(THREADS, *parts)
    result = project.whyidle("run", "--", sys.executable, "-W", "error", "train.py")
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("rest", ["", "exit()\nimport torch\nos.unshare(0)"])
def test_no_thread_is_added_without_torch_or_with_unshare(project, rest):
    assert output_of(project, "print(threads())", rest) == ["1"]


def test_work_before_torch_is_sampled_on_both_sides_of_a_fork(project):
    script = """
        from whyidle.probe import startup_sampler
        samples = startup_sampler.startup_sampler.samples
        def prepare():
            while not any(stack[0][0].co_name == "prepare" for _, _, stack in samples):
                time.sleep(0.01)
        prepare()
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        samples.clear()
        prepare()
        print(len(threading.enumerate()))
        exit()
        import torch
    """
    assert output_of(project, script) == ["1"]
