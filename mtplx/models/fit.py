"""The one rule for whether a model fits in memory, which every command goes by."""

from mtplx.machine import Machine

SHARED_MACHINE = 0.75  # of memory; Metal's working set already leaves the system its share


def budget_bytes(machine: Machine, gigabytes: float | None) -> int:
    """The memory budget: --memory-budget, or else what this machine can spare."""
    if gigabytes:
        return int(gigabytes * 1e9)
    return int(machine.usable_memory * (1 if machine.metal else SHARED_MACHINE))
