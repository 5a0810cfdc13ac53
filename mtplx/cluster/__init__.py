"""Tensor parallelism over several machines.

Rank 0 runs the engine, and the other ranks repeat its forward passes.
"""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mtplx.cluster.communicator import Communicator


@functools.cache
def join() -> "Communicator | None":
    """Connect to the other ranks if `mlx.launch` started several. Otherwise return None."""
    hosts = os.environ.get("MLX_HOSTFILE")
    has_no_hosts = hosts and Path(hosts).is_file() and not Path(hosts).read_text().strip()
    was_launched = "MLX_RANK" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    if has_no_hosts or not was_launched:
        return None
    from mtplx.cluster.communicator import Communicator

    communicator = Communicator()
    return communicator if communicator.size > 1 else None
