"""What the names in a trace stand for."""

from __future__ import annotations

import re
import sys

import numpy as np

from whyidle.model.arrays import Ints, Mask
from whyidle.model.trace import Events

# Kernels.
COMMUNICATION = (
    r"(?i)nccl|rccl|msccl|nvshmem|deep_ep|cross_device_reduce"
    r"|^(?!triton_).*(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all)"
)
MATRIX_PRODUCT = (
    r"(?i)^(?!.*(triton_(poi|red|per)|depthwise|half|bfloat))"
    r".*(gemm|conv(?!ert)|[dw]grad|fprop|scudnn|winograd|cutlass)"
)
# Each library names the instruction or its tile shape.
TENSOR_CORES = (
    r"(?i)[hsi](884|1688|16816|16832|8816)|[hiwg]mma|tensorop|tensor\d+x|warpgroup|tf32|nvjet"
    r"|xmma(?!.{0,999}(ffma|simt))|flash|fmha|triton_tem|_MI\d+x\d+|xdl|mfma|igemm_\w{1,99}_gtcx"
    r"|^bmm_.*sm\d{3}|matmul_ogs|marlin|machete|deep_gemm"
)

# Inductor names a kernel after the operators around it, so its own say nothing of products.
INDUCTOR_PREFIXES = ("triton_poi", "triton_red", "triton_per", "triton_for", "triton_tem")
_NO_PRODUCT = r"^(?!triton_(poi|red|per|for)|.*(elementwise|[Rr]educe_kernel))"
ATTENTION_KERNEL = rf"{_NO_PRODUCT}(?i:.*(flash|fmha|attention|attn|sdpa))"
CONVOLUTION_KERNEL = rf"{_NO_PRODUCT}(?i:.*(conv(?!ert)|[dw]grad|fprop|scudnn|winograd|igemm_))"
MATMUL_KERNEL = (
    rf"{_NO_PRODUCT}(?i:.*((?<!fb)gem[mv]|matmul|nvjet|Cijk_|triton_tem|marlin|cutlass))"
)
ANY_PRODUCT = f"{ATTENTION_KERNEL}|{CONVOLUTION_KERNEL}|{MATMUL_KERNEL}"
TF32 = r"tf32|s1688"

# Copies.
TO_THE_DEVICE = r"HtoD|Host ?(->|To) ?Dev"
TO_THE_HOST = r"DtoH|Device ?To ?Host"
PAGEABLE = "Pageable"

# Calls.
LAUNCH = r"Launch(Cooperative)?Kernel|GraphLaunch"
SYNC = r"(Device|Stream|Event|Ctx)Synchronize"
COPY = r"Memcpy"
BLOCKING_COPY = r"Memcpy(?!.{0,99}Async)"
ALLOCATION = r"Malloc|MemAlloc|HostAlloc|Free|MemCreate|MemMap|MemUnmap|MemRelease|MemSetAccess"
SET_UP = (
    r"LibraryLoad|ModuleLoad|CtxCreate|PrimaryCtxRetain|cuInit|StreamCreate|StreamPriorityRange"
    r"|GraphInstantiate|(Begin|End)Capture"
)

# Ranges.
STEP = r"^ProfilerStep#\d+$"
NAMED_STEP = r"(?i:^\W*(train(ing)?[ _]?)?(step|iter(ation)?|batch)[\W_]*(\d+\W*)?$)"
OPTIMIZER = r"^Optimizer\.step#|(?i:^\W*optimizer([ _.]step)?\W*$)"
BACKWARD = r"^autograd::engine::|Backward\d*$|AccumulateGrad$|(?i:^\W*backward\W*$)"
OPERATOR = r"^\w+::\w+$"
# A kernel that one of these launches is the operator's own.
KNOWN_OPERATOR = r"^aten::|^triton_(poi|red|per|for)"
GPU_OPERATOR = r"^aten::(_?cudnn_(?!is)|miopen_|_(flash|efficient)_attention|record_stream)|^nccl:"
MODEL_WORK = (
    r"^aten::(add|badd)?b?mm$|^aten::(_?conv|linear$|matmul$|lstm|gru|embedding|scaled_dot_product)"
    r"|^autograd::engine::|Backward\d+$|^CompiledFunction|^Torch-Compiled Region"
)
NODE = r"^autograd::engine::evaluate_function|Backward\d*$|AccumulateGrad$"
MODULE = r"^nn\.Module: "
COMPILED = r"^CompiledFunction|^Torch-Compiled Region|^## Call CompiledFxGraph"
LOADER = (
    r"^enumerate\(Data(Loader|Pipe)\)#|dataloader_next$"
    r"|(?i:^\W*(data[ _-]?(load(ing|er)?)?|(load|next|get|fetch)[ _](data|batch))\W*$)"
)
ONE_PROCESS_LOADER = "_SingleProcessDataLoaderIter"
LOADER_WITH_WORKERS = "_MultiProcessingData"
COMPILING = r"^_compile\.|dynamo_timed|^entire_frame_compile|^backend_compile"
HOST_COLLECTIVE = r"^gloo:|^c10d::(monitored_)?barrier"
NCCL_CALL = r"^nccl:"
C10D_CALL = r"^c10d::"
DDP_FORWARD = r"^DistributedDataParallel\.forward"
GRADIENT_IS_READY = r"^autograd::engine::evaluate_function: .*AccumulateGrad$"
FSDP = r"^FSDP::|^FullyShardedDataParallel\.(?!forward)"
EMBEDDING = r"^aten::embedding$"
PROFILER = r"^Activity Buffer Request|^Buffer Flush"

# Python functions.
TORCH_FRAME = r"^<built-in |(^|/)torch/"
LOADER_FRAME = r"dataloader\.py\(\d+\): __(next|iter)__$|: (get|next|load)_batch$"
COLLATE_FRAME = r"(?i)collat\w{0,99}(\.py\(|$)"
READING_FRAME = r"^<built-in (method (read|readinto|recv|recv_into) of|function (open|sleep)>)"
COMPILING_FRAME = r"_dynamo/convert_frame\.py\(\d+\): _compile$"
CHECKPOINT_FRAME = r"torch/serialization\.py|safetensors/|torch/distributed/checkpoint/"
# Not all of these libraries: a progress bar's loop and a tracker's wrapper hold the user's work.
LOGGING_FRAME = (
    r"(^|/)(logging|tensorboardX?)/.{0,300}\.py\(|^<built-in function print>"
    r"|(^|/)(wandb|mlflow|tqdm)/.{0,300}\): (log\w*|refresh|update|set_postfix|set_description)$"
)
GC_FRAME = r"^<built-in function collect>"
PROFILER_FRAME = r"torch/(autograd|profiler)/profiler\.py\(\d+\): (step|start|stop|_?\w+_trace)$"

_FRAME = re.compile(r"(?=.*\Z)(.+)\((\d+)\): (.+)")  # A line break would make it backtrack.
# The profiler cuts each path down to what follows sys.path, so a library is known only by name.
_LIBRARIES = {
    *sys.stdlib_module_names,
    *("torch", "torchvision", "torchaudio", "torchmetrics", "torchdata", "torchrec", "torchao"),
    *("numpy", "scipy", "pandas", "sklearn", "PIL", "cv2", "albumentations", "h5py", "pyarrow"),
    *("transformers", "diffusers", "accelerate", "peft", "trl", "tokenizers", "safetensors"),
    *("datasets", "timm", "einops", "lightning", "pytorch_lightning", "lightning_fabric"),
    *("deepspeed", "megatron", "apex", "triton", "flash_attn", "xformers", "vllm", "sglang"),
    *("tqdm", "wandb", "mlflow", "tensorboard", "hydra", "ray", "IPython", "ipykernel", "whyidle"),
} - {"code", "test"}
_GENERATED = re.compile(r"-packages/|/lib/python\d|torchinductor_|^<")
_HOME = re.compile(r"^(.*[/\\](home|users)[/\\][^/\\]+|/root)[/\\]", re.IGNORECASE)


class Names:
    """A trace's table of names. Each is matched once, however many events have it."""

    def __init__(self, texts: list[str]) -> None:
        self.texts = texts
        # By the id of a column of names, which is kept so that no other gets its id.
        self._used: dict[int, tuple[Ints, list[int]]] = {}

    def match(self, events: Events, pattern: str) -> Mask:
        search = re.compile(pattern).search
        matching = [number for number in self.used_by(events) if search(self.texts[number])]
        if not matching:
            return np.zeros(len(events), dtype=bool)
        if len(matching) == 1:
            return np.equal(events.name, matching[0])
        hits = np.zeros(len(self.texts), dtype=bool)
        hits[matching] = True
        return hits.take(events.name)

    def used_by(self, events: Events) -> list[int]:
        column = events.name
        if id(column) not in self._used:
            self._used[id(column)] = column, np.flatnonzero(np.bincount(column)).tolist()
        return self._used[id(column)][1]


def users_frame(text: str) -> tuple[str, str] | None:
    """Return `file:line` and the function, unless the frame is a library's."""
    found = _FRAME.fullmatch(text)
    if found is None or _GENERATED.search(found[1]):
        return None
    if found[1].partition("/")[0].removesuffix(".py") in _LIBRARIES:
        return None
    return f"{_HOME.sub('~/', found[1])}:{found[2]}", found[3]


def library_line(text: str) -> str | None:
    """Return `file:line` of a module's forward that a library other than torch defines."""
    found = _FRAME.fullmatch(text)
    if found is None or found[3] != "forward" or users_frame(text) or re.search(TORCH_FRAME, text):
        return None
    path = found[1].rpartition("-packages/")[2]
    if _GENERATED.search(path):
        return None
    return f"{path}:{found[2]}"


def short_kernel_name(text: str, length: int = 120) -> str:
    text = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", text)
    if len(text) > length:
        return text[: length - 3] + "..."
    return text
