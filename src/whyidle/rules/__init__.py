"""The rules, a topic to each file or folder: its thresholds, its words and its fixes."""

from whyidle.rules import (
    gaps,
    host_work,
    incomplete_data,
    no_loss,
    rollouts,
    serving,
    settings,
    slow_start,
    trends,
)
from whyidle.rules.device import copies, launches, optimizer, syncs
from whyidle.rules.engine import Rule
from whyidle.rules.input import input_bound
from whyidle.rules.machine import (
    cpu_contention,
    gil,
    gpu_health,
    host_pressure,
    memory,
    neighbours,
    utilization,
)
from whyidle.rules.ranks import communication, stragglers
from whyidle.rules.stops import stopped

# Root causes come first: a rule does not see the time that an earlier one explains.
RULES: tuple[Rule, ...] = (
    serving.stalled_server,
    serving.failing_requests,
    serving.kv_cache_pressure,
    serving.queue_bound,
    serving.slow_tokenizer,
    serving.unbatched,
    serving.dominant_phase,
    no_loss.waiting_for_requests,
    settings.anomaly_detection,
    settings.launch_blocking,
    trends.recompiling,
    trends.cudnn_autotuning,
    trends.slowing_down,
    stragglers.stragglers,
    stragglers.traced_straggler,
    communication.communication_bound,
    gil.gil_contention,
    cpu_contention.cpu_contention,
    neighbours.neighbours,
    rollouts.rollout_bound,
    input_bound.input_bound,
    host_work.residual_heavy,
    optimizer.optimizer_on_cpu,
    syncs.sync_bound,
    copies.h2d_bound,
    launches.launch_bound,
    utilization.gpus_taking_turns,
    host_pressure.host_pressure,
    cpu_contention.full_cores,
    memory.memory_creep,
    memory.memory_pressure,
    utilization.model_on_cpu,
    utilization.spare_gpus,
    settings.small_batch,
    host_work.work_before_the_gpu_starts,
    settings.full_precision,
    settings.cudnn_benchmark_off,
    gpu_health.gpu_health,
    # These describe the job where no cause has been found.
    utilization.low_utilization,
    utilization.low_utilization_in_logs,
    incomplete_data.in_the_run,
    incomplete_data.in_the_requests,
    incomplete_data.in_the_trace,
    incomplete_data.in_the_logs,
    no_loss.healthy_run,
    no_loss.healthy_trace,
    no_loss.healthy_log,
    no_loss.traceml_verdict,
    stopped.hang_or_death,
    slow_start.slow_start,  # Late, so that the steps still get their own verdict.
    # These yield only gaps.
    gaps.in_the_files,
    gaps.in_the_recording,
    gaps.in_the_gpu_readings,
    gaps.between_ranks,
    gaps.in_the_steps,
    gaps.in_the_requests,
    gaps.in_the_traces,
    gaps.in_the_logs,
)
