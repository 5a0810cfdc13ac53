"""One interface over stock MLX and our own kernels."""

import functools
import logging
import os
import sys

from mtplx.kernels.stock import StockBackend
from mtplx.types import OptionError

log = logging.getLogger(__name__)

Backend = StockBackend


def select_backend() -> Backend:
    """The fastest backend that works here, unless MTPLX_KERNELS=off asks for stock MLX."""
    choice = os.environ.get("MTPLX_KERNELS", "").strip().lower() or "on"
    if choice not in ("on", "off"):
        raise OptionError(f"MTPLX_KERNELS must be on or off, not {choice!r}.")
    stock = StockBackend()
    if choice == "on" and stock.name == "metal":
        from mtplx.kernels.metal.backend import MetalBackend

        return MetalBackend()
    return (
        _cpu_backend() if choice == "on" and sys.platform == "linux" and not stock.on_gpu else stock
    )


@functools.cache
def _cpu_backend() -> Backend:
    from mtplx.kernels.cpu import build
    from mtplx.kernels.cpu.backend import CpuBackend

    try:
        return CpuBackend(build.load())
    except build.BuildError as error:
        log.warning("Using stock MLX, which is many times slower than our CPU kernels: %s.", error)
        return StockBackend()
