"""How each framework is told to compute in 16 bits."""

from __future__ import annotations

from whyidle.analysis.frameworks import DEEPSPEED, FSDP1, Framework
from whyidle.model.process import Process

# The compute capability of Ampere, the first with bf16 and TF32.
BF16_SINCE = 8


def has_bf16(process: Process) -> bool:
    return (process.compute_capability or BF16_SINCE) >= BF16_SINCE


def precision_setting(framework: Framework, process: Process) -> str:
    """Return the setting of FSDP or DeepSpeed. Autocast would leave the exchanges in float32."""
    if framework.title == DEEPSPEED and has_bf16(process):
        return '"bf16": {"enabled": true}'
    if framework.title == DEEPSPEED:
        return '"fp16": {"enabled": true}'
    policy = "mp_policy=MixedPrecisionPolicy"
    scaler = "GradScaler"
    if framework.title == FSDP1:
        policy = "mixed_precision=MixedPrecision"
        scaler = "ShardedGradScaler"
    if has_bf16(process):
        return f"{policy}(param_dtype=torch.bfloat16)"
    return f"{policy}(param_dtype=torch.float16) with a {scaler}"


def use_low_precision(framework: Framework, process: Process) -> str:
    """Return the edit, in lower case and with no full stop."""
    setting = precision_setting(framework, process)
    if framework.title == DEEPSPEED:
        return f"set {setting} in DeepSpeed's config"
    if framework.title == FSDP1:
        return f"give FSDP {setting}"
    return f"give fully_shard {setting}"
