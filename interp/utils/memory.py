"""How much memory a run may allocate."""

from pathlib import Path

import psutil
import torch

ACTIVATION_BYTES = 6 << 30
# A container's limit, under cgroup v2 and v1. psutil reports the whole host.
CGROUP_LIMIT_FILES = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def get_available_memory(device: torch.device) -> int:
    """Return a share of the free bytes on `device`. The rest is left for activations."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # Cached blocks are too fragmented for one large allocation.
        free, total = torch.cuda.mem_get_info(device)
        limit = total * torch.cuda.get_per_process_memory_fraction(device)
        free = max(0, min(free, int(limit) - torch.cuda.memory_reserved(device)))
        return free - min(ACTIVATION_BYTES, free // 3)
    process = psutil.Process()
    usage, limits = process.memory_info(), [psutil.virtual_memory().available]
    cgroup_limits = [file.read_text().strip() for file in CGROUP_LIMIT_FILES if file.exists()]
    limits += [int(limit) - usage.rss for limit in cgroup_limits if limit != "max"]
    if hasattr(process, "rlimit"):  # `ulimit -v` also counts memory that is never written.
        address_limit = process.rlimit(psutil.RLIMIT_AS)[0]
        limits += [address_limit - usage.vms] * (address_limit != psutil.RLIM_INFINITY)
    return max(0, min(limits) // 2)


def validate_memory_capacity(
    required_bytes: int, device: torch.device, description: str, remedy: str
) -> None:
    """Raise MemoryError if the tensors that `description` names exceed free memory on `device`."""
    if required_bytes > 1 << 28 and required_bytes > get_available_memory(device):
        raise MemoryError(
            f"{description} take {required_bytes / 1e9:.1f} GB, which exceeds free memory. {remedy}"
        )
