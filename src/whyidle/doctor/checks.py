"""Whether a machine is fit to start a job on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from whyidle.model.machine import Check, Machine, Mount, SeenGpu
from whyidle.units import count, size

BUSY_PCT = 5
# A display, or the driver's own reserve on old versions, takes less.
TAKEN_MEMORY_SHARE = 0.05
WARM_AT_IDLE_C = 65
# A core for the trainer, and a few for its loader.
FEWEST_CORES_PER_GPU = 4
SMALLEST_SHM_BYTES = 1 << 30

_NETWORK = (
    *("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "wekafs", "panfs"),
    *("afs", "9p", "virtiofs", "davfs", "drvfs", "dpc"),
)
_SLOW_ROUTES = ("SYS", "NODE", "PHB")


def _check(
    name: str, status: Literal["ok", "warning", "problem", "unknown"], found: str, fix: str = ""
) -> Check:
    return Check(name=name, status=status, found=found, fix=fix or None)


def checks_of(machine: Machine) -> list[Check]:
    return [
        _torch(machine),
        _driver(machine),
        *_baseline(machine.driver.gpus),
        *_topology(machine),
        _cores(machine),
        _shared_memory(machine),
        *map(_data, machine.mounts),
    ]


def _torch(machine: Machine) -> Check:
    torch, cards = machine.torch, machine.driver.gpus
    if torch.version is None:
        fix = "Install torch, or activate the environment that has it."
        return _check("torch", "problem", f"It cannot be imported: {torch.error}", fix)
    build = f"CUDA {torch.cuda}" if torch.cuda else f"ROCm {torch.hip}" if torch.hip else "the CPU"
    found = f"{torch.version}, built for {build},"
    if torch.error:
        fix = "Install a build of torch that supports this card and driver."
        return _check("torch", "problem", f"{found} fails on the GPU: {torch.error}", fix)
    if torch.gpu_count:
        found += f" runs on {count(torch.gpu_count, 'GPU')}"
        found += f" of {len(cards)}." if len(cards) > torch.gpu_count else "."
        return _check("torch", "ok", found)
    if not torch.cuda and not torch.hip:
        fix = "Install a CUDA build of torch."
    elif cards and machine.visible_gpus is not None:
        fix = f"Check CUDA_VISIBLE_DEVICES, which is {machine.visible_gpus!r}."
    else:
        fix = "See the driver, below."
    return _check("torch", "problem", f"{found} sees no GPU.", fix)


def _driver(machine: Machine) -> Check:
    driver, torch = machine.driver, machine.torch
    if driver.error and torch.hip:
        return _check("driver", "unknown", "Only NVIDIA's driver can be asked.")
    if driver.error or not driver.gpus:
        found = (
            f"No NVIDIA driver answered: {driver.error}." if driver.error else "It lists no GPU."
        )
        return _check("driver", "problem", found, "Install one. In Docker, pass --gpus all.")
    found = f"{driver.version or 'Its version is unknown'}"
    if driver.cuda is None:
        return _check("driver", "ok", f"{found}.")
    found += f", for CUDA up to {driver.cuda[0]}.{driver.cuda[1]}."
    # Within a major version, a newer toolkit runs on an older driver.
    major = (torch.cuda or "").partition(".")[0]
    if major.isdigit() and int(major) > driver.cuda[0] and not torch.gpu_count:
        fix = f"Upgrade the driver, or install torch for CUDA {driver.cuda[0]}."
        return _check("driver", "problem", f"{found} torch needs CUDA {major}.", fix)
    return _check("driver", "ok", found)


def _baseline(gpus: list[SeenGpu]) -> Iterator[Check]:
    for gpu in gpus:
        used, total, power_w, heat_c = map(
            gpu.readings.get,
            ("memory_used_bytes", "memory_total_bytes", "power_w", "temperature_c"),
        )
        facts = [(gpu.name or "unnamed").removeprefix("NVIDIA ")]
        facts += [] if gpu.util_pct is None else [f"{gpu.util_pct:.0f}% busy"]
        facts += [f"{size(used)} of {size(total)} taken"] if used is not None and total else []
        facts += [] if power_w is None else [f"{power_w:.0f} W"]
        facts += [] if heat_c is None else [f"{heat_c:.0f} C"]
        facts += [f"used by process {', '.join(map(str, gpu.pids[:4]))}"] if gpu.pids else []
        name, found = f"GPU {gpu.index}", f"{', '.join(facts)}."
        limit_w, default_w = map(gpu.readings.get, ("power_limit_w", "default_power_limit_w"))
        is_taken = used and total and used > TAKEN_MEMORY_SHARE * total
        if gpu.pids or is_taken or (gpu.util_pct or 0) > BUSY_PCT:
            fix = "Something else is using it. Stop that, or choose another card."
            if not gpu.pids:
                fix += " A container cannot see the processes of others."
            yield _check(name, "warning", found, fix)
        elif (heat_c or 0) >= WARM_AT_IDLE_C:
            yield _check(name, "warning", found, "It is hot while idle. Check its cooling.")
        elif limit_w and default_w and limit_w < default_w:
            found += f" Its power limit is {limit_w:.0f} W, of a usual {default_w:.0f} W."
            yield _check(name, "warning", found, f"sudo nvidia-smi -pl {default_w:.0f}")
        else:
            yield _check(name, "unknown" if gpu.util_pct is None and used is None else "ok", found)


def _topology(machine: Machine) -> Iterator[Check]:
    if len(machine.driver.gpus) < 2:
        return
    links = list(machine.driver.links.values())
    found = ", ".join(
        f"{count(links.count(kind), 'pair')} by {kind}" for kind in sorted(set(links))
    )
    if not links:
        yield _check("topology", "unknown", "The driver does not say how the GPUs are joined.")
    elif any(link in _SLOW_ROUTES for link in links):
        fix = "Those pairs talk through the CPU. Keep a job on near GPUs: see nvidia-smi topo -m."
        yield _check("topology", "warning", f"GPUs are joined: {found}.", fix)
    else:
        yield _check("topology", "ok", f"GPUs are joined: {found}.")


def _cores(machine: Machine) -> Check:
    gpu_count = machine.torch.gpu_count or len(machine.driver.gpus)
    found = f"{machine.usable_cores:.4g} of the machine's {machine.machine_cores} are usable"
    if not gpu_count:
        return _check("cores", "ok", f"{found}.")
    each = machine.usable_cores / gpu_count
    found += f": {each:.3g} for each GPU."
    if each >= FEWEST_CORES_PER_GPU:
        return _check("cores", "ok", found)
    fix = "That is too few to decode and augment. Ask for more CPUs, or prepare the data ahead."
    return _check("cores", "warning", found, fix)


def _shared_memory(machine: Machine) -> Check:
    if machine.shm_bytes is None:
        return _check("/dev/shm", "unknown", "It does not exist.")
    found = f"It holds {size(machine.shm_bytes)}."
    if machine.shm_bytes >= SMALLEST_SHM_BYTES:
        return _check("/dev/shm", "ok", found)
    fix = "Loader workers and NCCL fail when it fills. Enlarge it: docker run --shm-size=8g"
    return _check("/dev/shm", "warning", found, fix)


def _data(mount: Mount) -> Check:
    kind = mount.file_system
    if kind is None:
        return _check("data", "unknown", f"No mount that holds {mount.path} is listed.")
    # FUSE is how object stores are mounted. Its local uses go by these names.
    is_remote_fuse = kind.startswith("fuse") and kind not in ("fuseblk", "fuse.fuse-overlayfs")
    if kind.startswith(_NETWORK) or is_remote_fuse:
        what = "a FUSE mount, most often of remote storage" if is_remote_fuse else "a network mount"
        fix = "Small files are slow there. Copy the data to a local disk, or pack it into shards."
        return _check("data", "warning", f"{mount.path} is on {what} ({kind}).", fix)
    return _check("data", "ok", f"{mount.path} is on a local file system ({kind}).")
