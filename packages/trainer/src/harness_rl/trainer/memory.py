"""How much memory this process can still use."""

import os
from pathlib import Path

import psutil
import torch

GIB = 2**30


def free_bytes(device: torch.device) -> int:
    """Free memory on `device`, within a container's limit or `torch.cuda.set_per_process_memory_fraction`."""
    if device.type != "cuda":
        return min(psutil.virtual_memory().available, _container_room())
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def _container_room() -> int:
    group = Path("/sys/fs/cgroup")
    try:
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return int((group / "memory.max").read_text()) - int(used["anon"])
    except (OSError, KeyError, ValueError):  # No such group, or its limit is "max".
        return psutil.virtual_memory().total


def avoid_fragments() -> None:
    """`activation_budget` counts what torch has cached as free, which holds only if the pieces can be joined.

    Rows differ in length, so otherwise up to half of a card is soon in pieces that no tensor fits. The variable that
    does the same would reach the policy server too. A user who sets it has made the choice.
    """
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def activation_budget(parameters: list[torch.Tensor]) -> int:
    """The bytes that a forward pass may keep for its backward pass."""
    device = parameters[0].device
    gradients = sum(p.nbytes for p in parameters if p.requires_grad and p.grad is None)
    # A GPU loses a little to fragmentation. A CPU's memory is shared with the policy server and the sandboxes.
    share = 0.92 if device.type == "cuda" else 0.5
    return int(free_bytes(device) * share) - gradients - GIB
