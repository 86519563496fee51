"""Judges a machine's torch, driver, GPUs, cores, shared memory and data mounts."""

from __future__ import annotations

from typing import Literal

from whyidle.model.machine import Check, Machine, Mount, RefusedGpu, SeenGpu, Torch
from whyidle.units import count, size

BUSY_PCT = 5
# A display, or the driver's own reserve on old versions, takes less.
TAKEN_MEMORY_SHARE = 0.05
WARM_AT_IDLE_C = 65
# A core for the trainer, and a few for its loader.
FEWEST_CORES_PER_GPU = 4
SMALLEST_SHM_BYTES = 1 << 30

_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "wekafs", "panfs"),
    *("afs", "9p", "virtiofs", "davfs", "drvfs", "dpc"),
)
# Routes between two GPUs that pass through the CPU, as `nvidia-smi topo -m` names them.
_SLOW_ROUTES = ("SYS", "NODE", "PHB")

Status = Literal["ok", "warning", "problem", "unknown"]


def checks_of(machine: Machine) -> list[Check]:
    """Return the checks, in the order in which they are printed."""
    checks = [_check_torch(machine), _check_driver(machine)]
    by_index = {gpu.index: _check_gpu(gpu, machine) for gpu in machine.driver.gpus}
    by_index |= {gpu.index: _check_refused_gpu(gpu) for gpu in machine.driver.refused}
    checks += [by_index[index] for index in sorted(by_index)]
    if len(machine.driver.gpus) > 1:
        checks.append(_check_topology(machine))
    checks.append(_check_cores(machine))
    checks.append(_check_shared_memory(machine))
    checks += [_check_data(mount) for mount in machine.mounts]
    return checks


def _result(name: str, status: Status, text: str, fix: str | None = None) -> Check:
    return Check(name=name, status=status, found=text, fix=fix)


def _check_torch(machine: Machine) -> Check:
    torch = machine.torch
    gpus = machine.driver.gpus
    if torch.version is None:
        fix = "Install torch, or activate the environment that has it."
        return _result("torch", "problem", f"It cannot be imported: {torch.error}", fix)
    build = f"{torch.version}, built for {_build_target(torch)},"
    if torch.error:
        fix = "Install a build of torch that supports this card and driver."
        return _result("torch", "problem", f"{build} fails on the GPU: {torch.error}", fix)
    if torch.gpu_count:
        usable = count(torch.gpu_count, "GPU")
        if len(gpus) > torch.gpu_count:
            usable += f" of {len(gpus)}"
        return _result("torch", "ok", f"{build} runs on {usable}.")
    if not torch.cuda and not torch.hip:
        fix = "Install a CUDA build of torch."
    elif gpus and machine.visible_gpus is not None:
        fix = f"Check CUDA_VISIBLE_DEVICES, which is {machine.visible_gpus!r}."
    else:
        fix = "See the driver, below."
    return _result("torch", "problem", f"{build} sees no GPU.", fix)


def _build_target(torch: Torch) -> str:
    if torch.cuda:
        return f"CUDA {torch.cuda}"
    if torch.hip:
        return f"ROCm {torch.hip}"
    return "the CPU"


def _check_driver(machine: Machine) -> Check:
    driver = machine.driver
    torch = machine.torch
    install = "Install one. In Docker, pass --gpus all."
    if driver.error and torch.hip:
        return _result("driver", "unknown", "Only NVIDIA's driver can be asked.")
    if driver.error:
        return _result("driver", "problem", f"No NVIDIA driver answered: {driver.error}.", install)
    if driver.refused and not driver.gpus:
        fix = "Ask the scheduler for a GPU. In Docker, pass --gpus all."
        return _result("driver", "problem", "It refuses every GPU that it lists.", fix)
    if not driver.gpus:
        return _result("driver", "problem", "It lists no GPU.", install)
    version = driver.version or "Its version is unknown"
    if driver.cuda is None:
        return _result("driver", "ok", f"{version}.")
    major, minor = driver.cuda
    text = f"{version}, for CUDA up to {major}.{minor}."
    # Within a major version, a newer toolkit runs on an older driver.
    torch_major = (torch.cuda or "").partition(".")[0]
    if torch_major.isdigit() and int(torch_major) > major and not torch.gpu_count:
        fix = f"Upgrade the driver, or install torch for CUDA {major}."
        return _result("driver", "problem", f"{text} torch needs CUDA {torch_major}.", fix)
    return _result("driver", "ok", text)


def _check_refused_gpu(gpu: RefusedGpu) -> Check:
    name = f"GPU {gpu.index}"
    if gpu.is_forbidden:
        return _result(name, "unknown", "This job may not open it, as when it is another job's.")
    fix = "Look for Xid errors in dmesg. The machine may need a restart."
    return _result(name, "problem", f"The driver refused it: {gpu.error}.", fix)


def _place_in_torch(gpu: SeenGpu, machine: Machine) -> str:
    """Return a sentence for a card that torch numbers otherwise, or does not see."""
    uuids = [f"GPU-{uuid}" for uuid in machine.torch.gpu_uuids]
    if gpu.uuid in uuids and uuids.index(gpu.uuid) != gpu.index:
        return f" To torch it is cuda:{uuids.index(gpu.uuid)}."
    all_are_known = set(uuids) <= {other.uuid for other in machine.driver.gpus}  # Not under MIG.
    if uuids and all_are_known and gpu.uuid not in uuids:
        return " torch does not see it."
    return ""


def _check_gpu(gpu: SeenGpu, machine: Machine) -> Check:
    """Check that a GPU is free, cool and at its usual power limit."""
    name = f"GPU {gpu.index}"
    text = _describe_gpu(gpu) + _place_in_torch(gpu, machine)
    if _is_in_use(gpu):
        fix = "Something else is using it. Stop that, or choose another card."
        if not gpu.pids:
            fix += " A container cannot see the processes of others."
        return _result(name, "warning", text, fix)
    if (gpu.readings.get("temperature_c") or 0) >= WARM_AT_IDLE_C:
        return _result(name, "warning", text, "It is hot while idle. Check its cooling.")
    limit_w = gpu.readings.get("power_limit_w")
    default_w = gpu.readings.get("default_power_limit_w")
    if limit_w and default_w and limit_w < default_w:
        text += f" Its power limit is {limit_w:.0f} W, of a usual {default_w:.0f} W."
        return _result(name, "warning", text, f"sudo nvidia-smi -pl {default_w:.0f}")
    if gpu.util_pct is None and gpu.readings.get("memory_used_bytes") is None:
        return _result(name, "unknown", text)
    return _result(name, "ok", text)


def _is_in_use(gpu: SeenGpu) -> bool:
    used_bytes = gpu.readings.get("memory_used_bytes")
    total_bytes = gpu.readings.get("memory_total_bytes")
    if used_bytes and total_bytes and used_bytes > TAKEN_MEMORY_SHARE * total_bytes:
        return True
    return bool(gpu.pids) or (gpu.util_pct or 0) > BUSY_PCT


def _describe_gpu(gpu: SeenGpu) -> str:
    used_bytes = gpu.readings.get("memory_used_bytes")
    total_bytes = gpu.readings.get("memory_total_bytes")
    power_w = gpu.readings.get("power_w")
    temperature_c = gpu.readings.get("temperature_c")
    parts = [(gpu.name or "unnamed").removeprefix("NVIDIA ")]
    if gpu.util_pct is not None:
        parts.append(f"{gpu.util_pct:.0f}% busy")
    if used_bytes is not None and total_bytes:
        parts.append(f"{size(used_bytes)} of {size(total_bytes)} taken")
    if power_w is not None:
        parts.append(f"{power_w:.0f} W")
    if temperature_c is not None:
        parts.append(f"{temperature_c:.0f} C")
    if gpu.pids:
        parts.append(f"used by process {', '.join(map(str, gpu.pids[:4]))}")
    return f"{', '.join(parts)}."


def _check_topology(machine: Machine) -> Check:
    links = list(machine.driver.links.values())
    if not links:
        return _result("topology", "unknown", "The driver does not say how the GPUs are joined.")
    pairs = [f"{count(links.count(kind), 'pair')} by {kind}" for kind in sorted(set(links))]
    text = f"GPUs are joined: {', '.join(pairs)}."
    if any(link in _SLOW_ROUTES for link in links):
        fix = "Those pairs talk through the CPU. Keep a job on near GPUs: see nvidia-smi topo -m."
        return _result("topology", "warning", text, fix)
    return _result("topology", "ok", text)


def _check_cores(machine: Machine) -> Check:
    gpu_count = machine.torch.gpu_count or len(machine.driver.gpus)
    text = f"{machine.usable_cores:.4g} of the machine's {machine.machine_cores} are usable"
    if not gpu_count:
        return _result("cores", "ok", f"{text}.")
    cores_per_gpu = machine.usable_cores / gpu_count
    text += f": {cores_per_gpu:.3g} for each GPU."
    if cores_per_gpu >= FEWEST_CORES_PER_GPU:
        return _result("cores", "ok", text)
    fix = "That is too few to decode and augment. Ask for more CPUs, or prepare the data ahead."
    return _result("cores", "warning", text, fix)


def _check_shared_memory(machine: Machine) -> Check:
    if machine.shm_bytes is None:
        return _result("/dev/shm", "unknown", "It does not exist.")
    text = f"It holds {size(machine.shm_bytes)}."
    if machine.shm_bytes >= SMALLEST_SHM_BYTES:
        return _result("/dev/shm", "ok", text)
    fix = "Loader workers and NCCL fail when it fills. Enlarge it: docker run --shm-size=8g"
    return _result("/dev/shm", "warning", text, fix)


def _check_data(mount: Mount) -> Check:
    kind = mount.file_system
    if kind is None:
        return _result("data", "unknown", f"No mount that holds {mount.path} is listed.")
    # FUSE is how object stores are mounted. Its local uses go by these names.
    if kind.startswith("fuse") and kind not in ("fuseblk", "fuse.fuse-overlayfs"):
        storage = "a FUSE mount, most often of remote storage"
    elif kind.startswith(_NETWORK_FILE_SYSTEMS):
        storage = "a network mount"
    else:
        return _result("data", "ok", f"{mount.path} is on a local file system ({kind}).")
    fix = "Small files are slow there. Copy the data to a local disk, or pack it into shards."
    return _result("data", "warning", f"{mount.path} is on {storage} ({kind}).", fix)
