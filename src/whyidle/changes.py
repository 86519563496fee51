"""The changes that `tune` can make, by name. A trial and the diff both go by these tables."""

Changes = dict[str, int | bool]

REPLAY = "replay_batches"  # No change to keep: it measures the job with its input taken out.
NON_BLOCKING = "non_blocking"

LOADER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
# A DataLoader with no workers refuses these.
WORKER_OPTIONS = {
    "persistent_workers": False,
    "prefetch_factor": None,
    "multiprocessing_context": None,
    "timeout": 0,
}

# Calls that are left out.
GC_COLLECT, EMPTY_CACHE, ANOMALY = CALLS = ("gc_collect", "empty_cache", "anomaly_detection")

# Statements that go before the loop.
SWITCHES = {
    "threads": "torch.set_num_threads({value})",
    "gc_freeze": "gc.freeze()",
    "gc_threshold": "gc.set_threshold({value:_})",
    "tf32": 'torch.set_float32_matmul_precision("high")',
    "cudnn_benchmark": "torch.backends.cudnn.benchmark = True",
}
ON_THE_MODEL = {
    "bf16": '{model}.forward = torch.autocast("{device}", torch.bfloat16)({model}.forward)',
    "compile": "{model}.compile()",
}
ALTER_NUMERICS = ("tf32", "cudnn_benchmark", "bf16", "compile")


def statements(table: dict[str, str], changes: Changes, **names: str) -> list[str]:
    chosen = (name for name in table if name in changes)
    return [table[name].format(value=changes[name], **names) for name in chosen]


def described(changes: Changes) -> str:
    return ", ".join(f"{name}={value}" for name, value in changes.items()) or "as it is"
