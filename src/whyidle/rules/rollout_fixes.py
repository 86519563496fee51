"""The fixes for each part of a rollout, and what the first of them would gain."""

from __future__ import annotations

from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.rollouts.cost import Part, RolloutCost
from whyidle.model.claims import Fix, Gain

# The setting that forecasts assume: this many times the environments, prompts or scorers.
FACTOR = 4
# An estimate of the cost of sending one step to a subprocess and back.
HANDOFF_MS = 0.1
# An environment's step must take this many hand-offs for subprocesses to be the first fix.
MIN_HANDOFFS_PER_STEP = 5
# Where calls of only one size were seen, this share of a call is taken to be overhead.
UNKNOWN_FIXED_SHARE = 0.5
# The same for batches of up to FEW_ROWS, whose time goes to dispatch and to reading the weights.
FEW_ROWS = 8
FEW_ROWS_FIXED_SHARE = 0.85
# Of a vector environment's step, about this share is paid once for all of its environments.
ENVIRONMENT_FIXED_SHARE = 0.3
# The tensor operations around a call, such as sampling an action, hardly grow with the batch.
AROUND_CALLS_FIXED_SHARE = 0.95

_SAME_DATA = "for the same number of transitions per update"
_OVERLAP = Fix("Collect in actor processes while the learner updates, if stale actions will do.")
_ENGINE = Fix("Generate with an engine such as vLLM or SGLang; in TRL, set use_vllm=True.")


def _saved_share(factor: float) -> float:
    return 1 - 1 / factor


def _parallel(rank: RankFacts, part: Part) -> int:
    """Return how many copies of this work could run at once, up to FACTOR."""
    if part.blocked_share > 0.5 or rank.cores is None:
        return FACTOR
    return max(min(int(rank.cores.per_rank), FACTOR), 1)


def _larger_calls(rank: RankFacts, cost: RolloutCost) -> Gain:
    """Return what the policy gains from FACTOR times fewer calls, each as many times larger."""
    acting = cost.acting
    saved = _saved_share(FACTOR)
    model_ms = cost.policy.model_ms
    around_ms = cost.policy.ms - model_ms
    if acting and acting.is_learned_from:
        model_ms += rank.phase_ms("backward")
    most_ms = saved * (around_ms + model_ms)
    around_ms *= AROUND_CALLS_FIXED_SHARE
    if acting and acting.fixed_share is not None:
        likely_ms = saved * (around_ms + acting.fixed_share * model_ms)
        return Gain(likely_ms, 0.75 * likely_ms, most_ms)
    fixed_share = UNKNOWN_FIXED_SHARE
    if acting and acting.rows <= FEW_ROWS:
        fixed_share = FEW_ROWS_FIXED_SHARE
    likely_ms = saved * (around_ms + fixed_share * model_ms)
    return Gain(likely_ms, likely_ms / 2, most_ms)


def _more_environments(cost: RolloutCost) -> str:
    if cost.acting is None:
        return f"{FACTOR} times as many environments"
    return f"{FACTOR * cost.acting.rows:,} environments in place of {cost.acting.rows:,}"


def environment_fixes(rank: RankFacts, cost: RolloutCost) -> tuple[Fix, ...]:
    environment = cost.environment
    policy = _larger_calls(rank, cost)
    if environment.subprocess_share > 0.5:
        cheaper = Fix(
            "The environments already run in subprocesses, so each step waits for the slowest. "
            "Make a step half as costly: render less, shrink the observations, or use a native "
            "simulator such as EnvPool.",
            gain=Gain(0.4 * environment.ms, 0.1 * environment.ms, 0.5 * environment.ms),
        )
        return cheaper, _OVERLAP
    parallel = _parallel(rank, environment)
    rows = 1
    steps = 1.0
    if cost.acting:
        rows = cost.acting.rows
        steps = max(cost.acting.calls_per_step * rows, 1 / cost.acting.steps_per_rollout)
    is_costly = environment.ms / steps >= MIN_HANDOFFS_PER_STEP * HANDOFF_MS
    if parallel > 1 and is_costly:
        ideal_ms = _saved_share(parallel) * environment.ms
        handoff_ms = steps * HANDOFF_MS
        which = "the environments"
        if rows >= parallel:
            policy = Gain(0)
        else:
            which = _more_environments(cost)
        gain = Gain(
            ideal_ms - handoff_ms + policy.ms,
            0.6 * ideal_ms - handoff_ms,
            ideal_ms + (policy.most_ms or 0),
        )
        text = (
            f"Step {which} in subprocesses (gymnasium's AsyncVectorEnv, or SubprocVecEnv), "
            f"{_SAME_DATA}. The gain assumes that {parallel} run at once."
        )
        return Fix(text, gain=gain), _OVERLAP
    batched_ms = _saved_share(FACTOR) * environment.ms
    gain = Gain(0.8 * batched_ms + policy.ms, policy.least_ms, batched_ms + (policy.most_ms or 0))
    why = "A step is too short to gain from subprocesses."
    if is_costly:
        why = "With one core, subprocesses would gain nothing."
    text = (
        f"Step {_more_environments(cost)} in one call of a simulator that works on whole arrays "
        f"(EnvPool, or gymnasium.make_vec where it has one), {_SAME_DATA}. {why}"
    )
    return Fix(text, gain=gain), _OVERLAP


def policy_fixes(rank: RankFacts, cost: RolloutCost) -> tuple[Fix, ...]:
    if cost.decodes:
        return _generation_fixes(rank, cost)
    gain = _larger_calls(rank, cost)
    # Fewer turns of the loop also save the environment's overhead, and some of the bookkeeping.
    saved = _saved_share(FACTOR)
    likely_ms = gain.ms + saved * ENVIRONMENT_FIXED_SHARE * cost.environment.ms
    bookkeeping_ms = max(rank.phase_ms("residual") - cost.residual_ms, 0)
    most_ms = (gain.most_ms or 0) + saved * (cost.environment.ms + bookkeeping_ms)
    text = (
        f"Act for {_more_environments(cost)} in each call of the policy, and take {FACTOR} times "
        f"fewer steps in each, {_SAME_DATA}."
    )
    more = Fix(text, gain=Gain(likely_ms, gain.least_ms, most_ms))
    model_ms = cost.policy.model_ms
    smaller = Fix(
        "Act with a policy that takes half the time: a smaller one, or one in bf16 or compiled.",
        gain=Gain(model_ms / 2, model_ms / 4, model_ms / 2),
    )
    if gain.ms < model_ms / 4:  # Its calls are large enough already.
        return smaller, _OVERLAP
    if rank.process.device:
        return more, Fix("Act with a copy on the CPU, if the policy is small: it needs no syncs.")
    return more, _OVERLAP


def _generation_fixes(rank: RankFacts, cost: RolloutCost) -> tuple[Fix, ...]:
    acting = cost.acting
    model_ms = cost.policy.model_ms
    if acting and acting.inputs_grow and (acting.fixed_share or 0) < UNKNOWN_FIXED_SHARE:
        rereading_ms = (1 - (acting.fixed_share or 0)) * model_ms
        cache = Fix(
            "Each token reads the whole sequence again. Keep a KV cache (use_cache=True), and "
            "pass only the newest token.",
            gain=Gain(0.8 * rereading_ms, 0.5 * rereading_ms, rereading_ms),
        )
        return cache, _ENGINE
    gain = _larger_calls(rank, cost)
    if gain.ms < model_ms / 4:
        half_ms = cost.policy.ms / 2
        shorter = Fix(
            "Generate half as many tokens: cap the completions' length, or make fewer of them.",
            gain=Gain(half_ms, half_ms / 2, 1.3 * half_ms),
        )
        return shorter, _ENGINE
    text = (
        f"Generate for {FACTOR} times as many updates in one batch, if memory allows; in TRL, "
        "raise steps_per_generation."
    )
    return Fix(text, gain=gain), _ENGINE


def reward_fixes(rank: RankFacts, cost: RolloutCost) -> tuple[Fix, ...]:
    reward = cost.reward
    overlap = Fix("Score one batch while the next is generated, and cache repeated results.")
    half = Gain(reward.ms / 2, reward.ms / 4, _saved_share(FACTOR) * reward.ms)
    if reward.model_ms > reward.ms / 2:
        text = (
            "Halve the reward model's time: score all samples in one call, in bf16, or with a "
            "smaller model."
        )
        return Fix(text, gain=half), overlap
    parallel = _parallel(rank, reward)
    if parallel == 1:
        text = "Halve the reward's cost: score the whole batch at once, with operations on arrays."
        return Fix(text, gain=half), overlap
    pool = "processes"
    if reward.blocked_share > 0.5:
        pool = "threads"
    ideal_ms = _saved_share(parallel) * reward.ms
    text = f"Score {parallel} samples at once, in a pool of {pool} that lasts the whole run."
    return Fix(text, gain=Gain(0.95 * ideal_ms, 0.6 * ideal_ms, ideal_ms)), overlap
