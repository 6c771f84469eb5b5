"""How much memory and how many CPUs a run may use: the user's limit, and what the device or container really has."""

import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from lit_efficient.core.sizes import show
from lit_efficient.core.technique import Run

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
SHARED_MEMORY = Path("/dev/shm")

# What plans may fill. An allocator holds more than its tensors, and free memory is shared with other programs.
_USABLE_SHARE_OF_FREE = 0.8
_USABLE_SHARE_OF_LIMIT = {"cpu": 0.98, "cuda": 0.92}


@dataclass(frozen=True)
class Limit:
    """How many bytes of tensors the training device may hold. ``is_users`` if ``memory_limit`` has set ``most``."""

    most: int
    usable: int
    """What to plan for; the rest is the margin."""
    is_users: bool

    def __str__(self) -> str:
        return f"{show(self.most)} ({'`memory_limit`' if self.is_users else 'what is free'})"


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_limits())])


def free_memory(device: torch.device, *, within_fraction: bool = True) -> int:
    """What this process could still allocate."""
    if device.type == "cuda":
        allocated = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - allocated
        fraction = torch.cuda.get_per_process_memory_fraction(device) if within_fraction else 1.0
        return min(free, int(fraction * total_memory(device)) - allocated)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    bounds = (*_container_limits(), *_process_limits())
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in bounds)]))


def asked_bytes(run: Run) -> int | None:
    """The smallest of the user's limits."""
    device = run.trainer.strategy.root_device
    return min(
        (each.bytes_of(total_memory(device) if each.is_share else 0) for each in run.memory_limits), default=None
    )


def keep_to_limits(run: Run) -> int | None:
    """Return ``asked_bytes``, and make CUDA's allocator refuse to reserve more until the run ends."""
    asked, device = asked_bytes(run), run.trainer.strategy.root_device
    if asked is not None and device.type == "cuda":
        before = torch.cuda.get_per_process_memory_fraction(device)
        run.attachments.callback(torch.cuda.set_per_process_memory_fraction, before, device)
        asked = min(asked, round(before * total_memory(device)))
        torch.cuda.set_per_process_memory_fraction(asked / total_memory(device), device)
        torch.cuda.empty_cache()
    return asked


def find_limit(asked: int | None, device: torch.device, held: int, processes: int) -> Limit:
    """The user's limit, or what is free if that is less. The run holds ``held`` bytes; ``processes`` share the RAM."""
    # With a limit, CUDA's fraction is that same limit, which has its own margin.
    free = free_memory(device, within_fraction=asked is None) // (processes if device.type == "cpu" else 1)
    usable = held + int(_USABLE_SHARE_OF_FREE * free)
    if asked is None or asked > held + free:
        return Limit(held + free, usable, is_users=False)
    return Limit(asked, min(asked_limit(asked, device).usable, usable), is_users=True)


def asked_limit(asked: int, device: torch.device) -> Limit:
    share = _USABLE_SHARE_OF_LIMIT.get(device.type, _USABLE_SHARE_OF_LIMIT["cuda"])
    return Limit(asked, int(share * asked), is_users=True)


def usable_cpus() -> int:
    """The cores that this process may run on, or fewer if its container has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(math.ceil(quota) for quota in _container_cpus())])


def free_shared_memory() -> int:
    """The room for tensors on their way between processes. It counts toward a container's memory too."""
    free = free_memory(torch.device("cpu"))
    return min(free, shutil.disk_usage(SHARED_MEMORY).free) if SHARED_MEMORY.is_dir() else free


def _process_limits() -> Iterator[tuple[int, int]]:
    """(limit, bytes in use) under ``ulimit -d``, where the system has it."""
    process = psutil.Process()
    if psutil.LINUX and (limit := process.rlimit(psutil.RLIMIT_DATA)[0]) != psutil.RLIM_INFINITY:
        yield limit, process.memory_info().data


def _container_limits() -> Iterator[tuple[int, int]]:
    """(limit, bytes in use) of each control group."""
    for folder, is_unified in _control_groups("memory"):
        files = (
            ("memory.max", "memory.current", "inactive_file")
            if is_unified
            else ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        )
        try:
            limit, used = (int((folder / name).read_text()) for name in files[:2])
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # no such group here, or its limit is "max"
            continue
        yield limit, used - int(statistics.get(files[2], 0))  # the kernel drops cached files when it must


def _container_cpus() -> Iterator[float]:
    for folder, is_unified in _control_groups("cpu"):
        files = ("cpu.max",) if is_unified else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        try:
            quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            yield quota / period


def _control_groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's control group and those around it, and whether each is of version 2."""
    try:
        groups = [line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in groups:
        if not controllers or controller in controllers.split(","):
            root, own = CGROUP_ROOT / controller if controllers else CGROUP_ROOT, Path(path.lstrip("/"))
            yield from ((root / part, not controllers) for part in (own, *own.parents))
