"""How much memory a run may use: the user's limit, and what the device or container really has."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from lit_efficient.core.sizes import show
from lit_efficient.core.technique import Run

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

# What plans may fill. An allocator holds more than its tensors, and free memory is shared with other programs.
_USABLE_SHARE_OF_FREE = 0.8
_USABLE_SHARE_OF_LIMIT = {"cpu": 0.98, "cuda": 0.92}


@dataclass(frozen=True)
class Limit:
    """Bytes of tensors on the training device."""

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


def free_memory(device: torch.device) -> int:
    """What this process could still allocate."""
    if device.type == "cuda":
        allocated = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - allocated
        return min(free, int(torch.cuda.get_per_process_memory_fraction(device) * total_memory(device)) - allocated)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _container_limits())]))


def keep_to_limits(run: Run) -> int | None:
    """The smallest of the user's limits in bytes. CUDA's allocator refuses to reserve more until the run ends."""
    device = run.trainer.strategy.root_device
    sizes = (amount.bytes_of(total_memory(device) if amount.is_share else 0) for amount in run.memory_limits)
    asked = min(sizes, default=None)
    if asked is not None and device.type == "cuda":
        before = torch.cuda.get_per_process_memory_fraction(device)
        run.attachments.callback(torch.cuda.set_per_process_memory_fraction, before, device)
        torch.cuda.set_per_process_memory_fraction(min(before, asked / total_memory(device)), device)
        torch.cuda.empty_cache()
    return asked


def find_limit(asked: int | None, device: torch.device, held: int, processes: int) -> Limit:
    """``held`` is what the run's tensors take now; ``processes`` on this machine share its RAM."""
    free = free_memory(device) // (processes if device.type == "cpu" else 1)
    usable = held + int(_USABLE_SHARE_OF_FREE * free)
    if asked is None or asked > held + free:
        return Limit(held + free, usable, is_users=False)
    share = _USABLE_SHARE_OF_LIMIT.get(device.type, _USABLE_SHARE_OF_LIMIT["cuda"])
    return Limit(asked, min(int(share * asked), usable), is_users=True)


def _container_limits() -> Iterator[tuple[int, int]]:
    """(limit, bytes in use) of this process's control group and those around it, in version 2 or 1."""
    try:
        groups = [line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in groups:
        if not controllers:
            root, files = CGROUP_ROOT, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root, files = (
                CGROUP_ROOT / "memory",
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            )
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):
            try:
                limit, used = (int((folder / name).read_text()) for name in files[:2])
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group here, or its limit is "max"
                continue
            yield limit, used - int(statistics.get(files[2], 0))  # the kernel drops cached files when it must
