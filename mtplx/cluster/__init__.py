"""One model over several machines. Rank 0 decides everything; the others repeat its passes."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mtplx.cluster.communicator import Communicator


@functools.cache
def join() -> "Communicator | None":
    """The link to the other ranks, if `mlx.launch` started several."""
    hosts = os.environ.get("MLX_HOSTFILE")
    alone = hosts and Path(hosts).is_file() and not Path(hosts).read_text().strip()
    if alone or not {"MLX_RANK", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys():
        return None
    from mtplx.cluster.communicator import Communicator

    communicator = Communicator()
    return communicator if communicator.size > 1 else None
