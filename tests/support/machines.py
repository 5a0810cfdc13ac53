"""Machines to choose and size models for."""

from mtplx.machine import GIB, Machine


def mac(chip, memory):
    return Machine(
        chip, memory * GIB, int(memory * GIB * (0.75 if memory > 32 else 2 / 3)), metal=True
    )
