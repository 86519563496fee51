"""One function for each finding on inference, from root causes to plain description."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from whyidle.analysis.serving.metrics import FULL_CACHE_SHARE, Load
from whyidle.journal.marks import HANG_AFTER_S
from whyidle.model.summary import Finding, Serving
from whyidle.rules.finding import at, finding
from whyidle.rules.incomplete import incomplete
from whyidle.units import count, duration, milliseconds, number

# Shares of the time that requests spend in the server.
QUEUE_SHARE, CRITICAL_QUEUE_SHARE, TOKENIZER_SHARE = 0.2, 0.4, 0.2
PREEMPTED_SHARE = FAILED_SHARE = 0.01  # Of the requests.
FULL_CACHE_TIME_SHARE = 0.25
UNBATCHED_SIZE, ALONE_SHARE = 1.2, 0.9
# A server's first few requests load its tokenizer.
FEWEST_REQUESTS = 10

_SLOTS = {"vLLM": "--max-num-seqs", "SGLang": "--max-running-requests", "llama.cpp": "--parallel"}
_MORE_CACHE = {
    "vLLM": "Raise --gpu-memory-utilization, use --kv-cache-dtype fp8, or lower --max-num-seqs.",
    "SGLang": "Raise --mem-fraction-static, use --kv-cache-dtype fp8_e5m2, or lower "
    "--max-running-requests.",
    "llama.cpp": "Raise --ctx-size, quantize the cache with --cache-type-k, or lower --parallel.",
}


@dataclass(frozen=True)
class Seen:
    serving: Serving
    load: Load | None = None  # Of a server that was scraped.
    where: str | None = None  # The lines that call generate() and the tokenizer.
    tokenizer_where: str | None = None

    def share(self, phase: str) -> float:
        phases_s = self.serving["phases_s"]
        return phases_s.get(phase, 0) / (sum(phases_s.values()) or 1)

    @property
    def is_in_process(self) -> bool:
        return self.serving["setup_s"] is not None


def serving_findings(seen: Seen) -> list[Finding]:
    rules = (
        _stalled,
        _failing,
        _kv_cache_pressure,
        _queue_bound,
        _slow_tokenizer,
        _unbatched,
        _dominant_phase,
    )
    return [found for rule in rules for found in rule(seen)] or [_too_little(seen)]


def _stalled(seen: Seen) -> Iterator[Finding]:
    # Only vLLM's counters move with every token.
    if seen.load and seen.load.stalled_s >= HANG_AFTER_S and seen.serving["source"] == "vLLM":
        yield finding(
            "HANG",
            "critical",
            headline=f"no token has come for {duration(seen.load.stalled_s)}.",
            evidence="The server says that requests are running, and none of its counters moves.",
            fix="Read the server's log, and take its workers' stacks with py-spy dump.",
        )


def _failing(seen: Seen) -> Iterator[Finding]:
    failed = seen.serving["failed_requests"] or 0
    if failed and (share := failed / (failed + (seen.serving["requests"] or 0))) >= FAILED_SHARE:
        yield finding(
            "FAILING",
            "critical",
            headline=f"{share:.0%} of the requests failed.",
            evidence=f"The figures leave out {count(failed, 'request')}, and so flatter it.",
            fix="Read the server's log and the load generator's errors, and run it again.",
        )


def _kv_cache_pressure(seen: Seen) -> Iterator[Finding]:
    serving, load = seen.serving, seen.load
    preempted, peak_pct = serving["preemptions"] or 0, serving["kv_cache_pct"]
    preempts = preempted > 0 and preempted >= PREEMPTED_SHARE * (serving["requests"] or 0)
    is_full = load and load.full_cache_share >= FULL_CACHE_TIME_SHARE
    if load is None or not (preempts or is_full):
        return
    facts = (
        [f"It preempted {count(preempted, 'request')}, whose work is redone."] if preempted else []
    )
    if peak_pct and peak_pct >= 100 * FULL_CACHE_SHARE:
        facts.append(
            f"It peaked at {peak_pct:.0f}%, and was over {FULL_CACHE_SHARE:.0%} in "
            f"{load.full_cache_share:.0%} of the scrapes that found a request."
        )
    facts += [f"{number(load.waiting_mean)} requests wait on average."] if load.waiting_mean else []
    yield finding(
        "KV_CACHE_PRESSURE",
        "critical"
        if preempts and is_full
        else "warning"
        if preempts or load.waiting_mean
        else "info",
        headline="the KV cache runs out of room.",
        evidence=" ".join(facts),
        fix=_MORE_CACHE[serving["source"]],
        cause="preemption" if preempts else "full",
    )


def _queue_share(seen: Seen) -> float:
    serving, levels = seen.serving, seen.serving["by_concurrency"]
    limit, concurrency = serving["admission_limit"], serving["concurrency"]
    if seen.load is None:  # A load generator sees no queue, only that more clients get no more.
        return 1 - limit / levels[-1]["concurrency"] if limit and levels else 0.0
    waiting_now = seen.load.waiting_mean / concurrency if concurrency else 0.0
    # Requests that still wait are in no histogram yet.
    return max(seen.share("queue"), waiting_now)


def _queue_bound(seen: Seen) -> Iterator[Finding]:
    serving, share = seen.serving, _queue_share(seen)
    if share < QUEUE_SHARE:
        return
    levels, limit, facts = serving["by_concurrency"], serving["admission_limit"], []
    if (wait_ms := serving["queue_ms"]["mean"]) is not None:
        facts.append(f"A request waits {milliseconds(wait_ms)} before it is scheduled.")
    if seen.load and seen.load.waiting_mean:
        running = (serving["concurrency"] or 0) - seen.load.waiting_mean
        facts.append(
            f"On average {number(seen.load.waiting_mean)} wait while {number(running)} run."
        )
    if len(levels) > 1:
        low, high = levels[0], levels[-1]
        facts.append(
            f"From {low['concurrency']:.0f} at once to {high['concurrency']:.0f}, a token's "
            f"latency grows {high['token_ms'] / low['token_ms']:.1f}x and throughput "
            f"{high['tokens_per_s'] / low['tokens_per_s']:.1f}x."
        )
    admit = f"Admit at most {limit} at once: more only wait" if limit else "Admit fewer at once"
    slots = _SLOTS.get(serving["source"], "the server's limit on sequences")
    yield finding(
        "QUEUE_BOUND",
        "critical" if share >= CRITICAL_QUEUE_SHARE else "warning",
        headline=f"{share:.0%} of a request's time is spent waiting for its turn.",
        evidence=" ".join(facts),
        fix=f"{admit}. To serve more, add a replica, or raise {slots} if memory allows.",
    )


def _slow_tokenizer(seen: Seen) -> Iterator[Finding]:
    share, requests = seen.share("tokenizing"), seen.serving["requests"] or 0
    if share < TOKENIZER_SHARE or (requests < FEWEST_REQUESTS and not seen.is_in_process):
        return
    timed = requests - (seen.serving["warmup_requests"] or 0)
    each_ms = 1000 * seen.serving["phases_s"]["tokenizing"] / timed
    found = finding(
        "INPUT_BOUND",
        "warning",
        headline=f"{share:.0%} of a request's time goes to the tokenizer"
        + ("." if seen.is_in_process else " and the API server."),
        evidence=f"Tokenizing{at(seen.tokenizer_where)} takes {milliseconds(each_ms)} a request."
        if seen.is_in_process
        else f"{milliseconds(each_ms)} of the first token's time is neither queue nor prefill.",
        fix="Use a fast tokenizer, tokenize whole batches, and cut texts to length first."
        if seen.is_in_process
        else "Give the API server more cores or processes (--api-server-count), or send token ids.",
        cause="tokenizer",
        where=seen.tokenizer_where,
    )
    found["speedup"] = 1 / max(1 - share, 0.01)
    yield found


def _unbatched(seen: Seen) -> Iterator[Finding]:
    serving, load = seen.serving, seen.load
    size = serving["batch_size"] or serving["concurrency"]
    if size is None or size > UNBATCHED_SIZE or not serving["generated_tokens"]:
        return
    fix = "Send several requests at once: the server batches them, at little cost in latency."
    if seen.is_in_process:
        fix = (
            f"Give generate(){at(seen.where)} several prompts at once, padded on the left, or a "
            "pipeline a batch_size. To serve requests, use a batching server such as vLLM."
        )
    elif load and load.alone_share < ALONE_SHARE and load.waiting_mean:
        fix = f"Requests are there, but run in turn. Raise {_SLOTS[serving['source']]}."
    idle = serving["idle_share"]
    yield finding(
        "UNBATCHED",
        "info",
        headline="one request runs at a time, so low GPU utilization is expected.",
        evidence="Each token takes a pass over all the weights, which would serve many requests "
        "for about the same cost."
        + (
            f" For {idle:.0%} of the time there is no request at all."
            if idle and idle >= 0.1
            else ""
        ),
        fix=fix,
        where=seen.where,
    )


def _dominant_phase(seen: Seen) -> Iterator[Finding]:
    prefill, decode = seen.share("prefill") + seen.share("first_token"), seen.share("decode")
    if not prefill and not decode:
        return
    serving, is_prefill = seen.serving, prefill > decode
    if is_prefill and "first_token" in serving["phases_s"] and (serving["concurrency"] or 2) > 1.5:
        yield incomplete(
            f"{prefill:.0%} of a request's time passes before its first token.",
            "That is the queue and the prefill, which these figures do not tell apart.",
            "Add a run with one client, or give the server's metrics.",
        )
        return
    lengths = (("Prompts", serving["prompt_length"]), ("Answers", serving["output_length"]))
    evidence = f"Prefill takes {prefill:.0%} and decode {decode:.0%}."
    evidence += " Prefill holds the queue too." if "first_token" in serving["phases_s"] else ""
    evidence += "".join(
        f" {what} average {length:,.0f} tokens." for what, length in lengths if length
    )
    yield finding(
        "COMPUTE_BOUND",
        "info",
        headline=f"{'prefill' if is_prefill else 'decode'} fills {max(prefill, decode):.0%} of a "
        "request's time.",
        evidence=evidence,
        fix="Shorten the prompts, or cache the prefix that they share."
        if is_prefill
        else "Each token reads all the weights: quantize them, decode speculatively, or ask for "
        "shorter answers.",
        cause="prefill" if is_prefill else "decode",
        where=seen.where,
    )


def _too_little(seen: Seen) -> Finding:
    if seen.serving["generated_tokens"] or seen.serving["requests"] or seen.serving["concurrency"]:
        return incomplete(
            "the server had requests, but their time cannot be split.",
            "Too few finished, or no time to a first token was recorded for them.",
            "Watch for longer, with requests that stream their answers.",
        )
    return incomplete(
        "no request was finished.",
        "The server's counters did not move. An idle server has no fault to find.",
        "Watch it while it has a load.",
    )
