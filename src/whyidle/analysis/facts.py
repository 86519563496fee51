"""Facts: every measurement of one job, each made on first use. It is the only input of a rule."""

from __future__ import annotations

from functools import cached_property

from whyidle.analysis.attached.job import AttachedJob, measure_attached
from whyidle.analysis.attached.rank import AttachedRank
from whyidle.analysis.breakdown import Breakdown, attached_losses, break_down
from whyidle.analysis.machine import readings
from whyidle.analysis.machine.gpu_health import GpuHealth
from whyidle.analysis.machine.job_healths import measure_healths
from whyidle.analysis.machine.links_and_clocks import Link, slowest_link
from whyidle.analysis.machine.log_facts import LogFacts, measure_logs
from whyidle.analysis.model.from_run import profile_run
from whyidle.analysis.model.from_trace import profile_trace
from whyidle.analysis.model.model_facts import ModelFacts
from whyidle.analysis.post_mortem.facts import PostMortem, examine
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.ranks.group import RankGroup
from whyidle.analysis.ranks.selection import RankSelection, select_ranks
from whyidle.analysis.series import Window
from whyidle.analysis.serving.serving_facts import ServingFacts, measure_serving
from whyidle.analysis.sources import Sources
from whyidle.analysis.steps.sampling_cost import MIN_TIMED_STEPS
from whyidle.analysis.steps.step_stats import StepStats, with_samples
from whyidle.analysis.tables.table_facts import TableFacts, measure_tables
from whyidle.analysis.traces.trace_facts import TraceFacts, measure_traces
from whyidle.model.kinds import Workload
from whyidle.model.log import Log
from whyidle.model.process import ProcessGroup
from whyidle.model.run import Run
from whyidle.model.summary import GpuReadings

# With this share of the steps on other threads, their work would pass for one thread's residual.
OTHER_THREADS_SHARE = 0.25


class Facts:
    """The measurements of a job. One that its sources cannot give is None, or empty."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.run = sources.job_run
        self._ranks: dict[int, RankFacts] = {}

    @cached_property
    def workload(self) -> Workload:
        if self.serving is None:
            return Workload.STEPS
        if self.serving.is_in_process:
            return Workload.GENERATION
        return Workload.SERVER

    @cached_property
    def breakdown(self) -> Breakdown:
        breakdown = break_down(self.rank, self.group, self.trace, self._stages_that_hold_up())
        if self.attached and self.attached.rank:
            losses = attached_losses(self.attached, self.attached.rank)
            return Breakdown((*losses, *breakdown.losses))
        return breakdown

    def _stages_that_hold_up(self) -> list[RankFacts]:
        """Return the stages with the costliest input and residual. They need not be busiest."""
        pipeline = self.selection.pipeline
        if pipeline is None or self.rank is None:
            return []
        stages = map(pipeline.held_up_by, ("input", "residual"))
        return [self.rank_of(stats) for stats in stages if stats]

    @cached_property
    def model(self) -> ModelFacts | None:
        """Return the inside of the model. A trace times each kernel, so it comes before a run."""
        profile = None
        if self.trace:
            profile = profile_trace(self.trace, self.rank)
        if profile is None and self.rank:
            profile = profile_run(self.rank)
        if profile is None:
            return None
        return ModelFacts(profile)

    # Of a run.

    @cached_property
    def selection(self) -> RankSelection:
        return select_ranks(self.run or Run())

    @property
    def group(self) -> RankGroup | None:
        return self.selection.group

    @cached_property
    def stats(self) -> StepStats | None:
        """Return the steps of the process that sets the pace, however few they are."""
        pace_setter = self.selection.pace_setter
        return pace_setter and with_samples(pace_setter)

    @property
    def has_too_few_steps(self) -> bool:
        if self.stats is None or self.stats.steady is None:
            return True
        return len(self.stats.steady.step_ms) < MIN_TIMED_STEPS

    @property
    def is_split_over_threads(self) -> bool:
        if self.stats is None:
            return False
        return self.stats.steps_on_other_threads >= self.stats.count * OTHER_THREADS_SHARE

    @cached_property
    def rank(self) -> RankFacts | None:
        """Return the rank that sets the pace, if its steps can be judged."""
        if self.stats is None or self.has_too_few_steps or self.is_split_over_threads:
            return None
        return self._rank_facts(self.stats)

    @cached_property
    def briefly_timed_rank(self) -> RankFacts | None:
        """Return the pace setter if it has too few timed steps to judge, but not to count FLOPs."""
        stats = self.stats
        if not (stats and stats.steady and stats.sampled) or self.is_split_over_threads:
            return None
        if not self.has_too_few_steps:
            return None
        return self._rank_facts(stats)

    def rank_in_row(self, row: int) -> RankFacts:
        """Return one of the compared ranks. Its journal is read in full on first use."""
        assert self.group
        return self.rank_of(self.group.rank_stats[row])

    def rank_of(self, stats: StepStats) -> RankFacts:
        if self.rank and stats is self.selection.pace_setter:
            return self.rank
        if id(stats) not in self._ranks:
            self._ranks[id(stats)] = self._rank_facts(with_samples(stats))
        return self._ranks[id(stats)]

    def _rank_facts(self, stats: StepStats) -> RankFacts:
        assert self.run and stats.steady and stats.sampled
        host = stats.process.host
        exposed_share = 1.0
        if self.selection.pipeline:
            exposed_share = self.selection.pipeline.exposed_shares.get(stats.process.rank, 1.0)
        return RankFacts(
            node=self.run.on(host),
            stats=stats,
            steady=stats.steady,
            sampled=stats.sampled,
            gpus=[gpu for gpu in self.gpus if gpu["host"] in (None, host)],
            ranks_on_node=sum(other.process.host == host for other in self.selection.rank_stats),
            stands_for_all=self.selection.stands_for_all(stats),
            exposed_share=exposed_share,
        )

    @cached_property
    def node(self) -> Run | None:
        """Return the run as the pace setter's node saw it."""
        if self.run and self.stats:
            return self.run.on(self.stats.process.host)
        return self.run

    @cached_property
    def steady_windows(self) -> dict[str, Window]:
        """Return each host's steady state, on its own clock."""
        if self.attached:
            return {self.attached.pace_setter.process.host: self.attached.pace_setter.window}
        return {
            stats.process.host: stats.edges_unix_s[1:]
            for stats in (*self.selection.rank_stats, self.stats)
            if stats and stats.steady
        }

    @cached_property
    def gpus(self) -> list[GpuReadings]:
        """Return the readings of the job's GPUs, on every node."""
        if self.run is None:
            return []
        return readings.all_gpu_readings(self.run, self.steady_windows)

    @cached_property
    def gpu_healths(self) -> list[GpuHealth]:
        """Return how each GPU that the job used fared in its node's steady state."""
        if self.run is None:
            return []
        used = {gpu["uuid"] for gpu in self.gpus if gpu["used_by_job"]}
        return measure_healths(self.run, self.steady_windows, used)

    @cached_property
    def link(self) -> Link | None:
        """Return the slowest link between the ranks' GPUs."""
        return self.link_within(None)

    def link_within(self, members: ProcessGroup | None) -> Link | None:
        """Return the slowest link between the GPUs of a process group, or of all ranks."""
        if self.run is None or self.group is None:
            return None
        processes = self.group.attempt.processes
        if members:
            processes = [process for process in processes if (process.rank or 0) in members]
        gpus = []
        for process in processes:
            gpus += readings.gpus_of(self.run.nodes.get(process.host, self.run), process)
        return slowest_link(len({process.host for process in processes}), gpus)

    # Of a run that `whyidle attach` sampled. It has no marks, and so no `stats` or `rank`.

    @cached_property
    def attached(self) -> AttachedJob | None:
        if self.run is None:
            return None
        return measure_attached(self.run)

    @property
    def attached_rank(self) -> AttachedRank | None:
        """Return the rank that sets the pace, if its samples can be judged."""
        if self.attached is None:
            return None
        return self.attached.rank

    @property
    def judged_rank(self) -> RankFacts | AttachedRank | None:
        return self.rank or self.attached_rank

    # Of other sources.

    @cached_property
    def trace(self) -> TraceFacts | None:
        if not self.sources.traces:
            return None
        return measure_traces(self.sources.traces)

    @cached_property
    def table(self) -> TableFacts | None:
        if not self.sources.tables:
            return None
        return measure_tables(self.sources.tables)

    @cached_property
    def log(self) -> LogFacts | None:
        """Return what the logs show. A machine that was watched with no job is one more log."""
        logs = list(self.sources.logs)
        if self.run:
            logs = readings.without_others_gpus(logs, self.run)
        machine = self.sources.watched_machine
        if machine:
            log = Log("a machine's readings", machine.gpus, gaps=machine.gaps)
            if not any(other.host for other in logs):  # vmstat also counts blocked processes.
                log.host = machine.host
            logs.insert(0, log)
        if not logs:
            return None
        return measure_logs(logs)

    @cached_property
    def post_mortem(self) -> PostMortem | None:
        """Return what flight-recorder dumps and the job's own log show of how it stopped."""
        if not self.sources.dumps and not self.sources.job_logs:
            return None
        world_size = None
        if self.selection.attempts:
            world_size = self.selection.attempts[-1].world_size
        return examine(self.sources.dumps, self.sources.job_logs, world_size)

    @cached_property
    def serving(self) -> ServingFacts | None:
        return measure_serving(self.sources, self.stats)
