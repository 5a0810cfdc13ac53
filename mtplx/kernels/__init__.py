"""One interface over stock MLX and our own kernels."""

import functools
import logging
import os
import sys

import mlx.core as mx

from mtplx.kernels.stock import StockBackend
from mtplx.types import OptionError

log = logging.getLogger(__name__)

Backend = StockBackend


def select_backend() -> Backend:
    """The fastest backend that works here, unless MTPLX_KERNELS=off asks for stock MLX."""
    choice = os.environ.get("MTPLX_KERNELS", "").strip().lower() or "on"
    if choice not in ("on", "off"):
        raise OptionError(f"MTPLX_KERNELS must be on or off, not {choice!r}.")
    if sys.platform == "linux" and mx.default_device() == mx.cpu and choice == "on":
        return _cpu_backend()
    return StockBackend()


@functools.cache
def _cpu_backend() -> Backend:
    from mtplx.kernels.cpu import build
    from mtplx.kernels.cpu.backend import CpuBackend

    try:
        return CpuBackend(build.load())
    except build.BuildError as error:
        log.warning("Using stock MLX, which is many times slower than our CPU kernels: %s.", error)
        return StockBackend()
