"""Messages between ranks over mx.distributed, and what happens when one stops answering."""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from mtplx.kernels.interface import release_thread, to_numpy
from mtplx.settings import parsers as v
from mtplx.types import ClusterError

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 120  # seconds for one pass; it has to cover a chunk of prompt
GRACE = 2  # seconds for open requests to get their error
BEAT = 0.1  # seconds between signs of life while idle
FIRST_BYTES = 512  # of a message; most fit, and need only one exchange


class Communicator:
    def __init__(self) -> None:
        stated = os.environ.get("MTPLX_CLUSTER_TIMEOUT", "").strip() or DEFAULT_TIMEOUT
        self._timeout = v.parse_one("MTPLX_CLUSTER_TIMEOUT", v.number(1), stated)
        try:
            self.group = mx.distributed.init(strict=True)
        except (RuntimeError, ValueError) as error:
            raise ClusterError(f"Cannot join the other ranks: {error}") from error
        self.rank, self.size = self.group.rank(), self.group.size()
        signs = {"MLX_HOSTFILE": "ring", "MLX_IBV_DEVICES": "jaccl", "NCCL_HOST_IP": "nccl"}
        self.transport = next((signs[name] for name in signs if name in os.environ), "mpi")
        self.on_failure: list[Callable[[Exception], None]] = []
        self._turn, self._failing = threading.Lock(), threading.Lock()
        self._deadline: float | None = None
        self._last, self._open = time.monotonic(), False
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextlib.contextmanager
    def exchange(self, timed: bool = True) -> Iterator[None]:
        """All that involves other ranks is evaluated in here. Any failure ends the process, since
        the ranks could no longer be in step."""
        with self._turn:
            self._deadline = time.monotonic() + self._timeout if timed else None
            try:
                yield
            except BaseException as error:
                self._fail(str(error) or type(error).__name__)
            self._deadline, self._last = None, time.monotonic()

    def _watch(self) -> None:
        while (deadline := self._deadline) is None or time.monotonic() < deadline:
            time.sleep(2 * BEAT)
        self._fail(f"no answer in {self._timeout:g} s, the MTPLX_CLUSTER_TIMEOUT")

    def _fail(self, cause: str) -> NoReturn:
        with self._failing:
            error = ClusterError(
                f"Rank {self.rank} has lost the cluster ({cause}). Start it again."
            )
            log.error("Error: %s", error)
            for callback in self.on_failure:
                callback(error)
            time.sleep(GRACE if self.on_failure else 0)
            os._exit(1)  # a thread that waits inside MLX would hold up an orderly exit

    def _sum(self, data: bytes, size: int) -> bytes:
        """On the CPU's stream: Metal gives up on a command buffer that waits for a few seconds."""
        words = mx.array(np.frombuffer(data.ljust(size + -size % 4, b"\0"), np.int32))
        total = mx.distributed.all_sum(words, group=self.group, stream=mx.cpu)
        return bytes(to_numpy(total))[:size]

    def broadcast(self, message: Any = None, sender: int = 0) -> Any:
        """Every rank calls it, and gets the sender's message."""
        body = json.dumps(message, separators=(",", ":")).encode()
        data = len(body).to_bytes(4) + body if self.rank == sender else b""
        first = self._sum(data[:FIRST_BYTES], FIRST_BYTES)
        end = 4 + int.from_bytes(first[:4])
        rest = self._sum(data[FIRST_BYTES:], end - FIRST_BYTES) if end > FIRST_BYTES else b""
        return json.loads((first + rest)[4:end])

    def gather(self, own: Any) -> list[Any]:
        """Each rank's value. It waits as long as the slowest takes to download and load."""
        with self.exchange(timed=False):
            return [self.broadcast(own, sender) for sender in range(self.size)]

    def keep_alive(self, message: Callable[[], Any]) -> None:
        """For rank 0: while idle, send `message()` now and then, so that a death is noticed."""

        def beat() -> None:
            while self._open:
                time.sleep(BEAT)
                if time.monotonic() - self._last >= BEAT:
                    with self.exchange():
                        self.broadcast(message()) if self._open else None
            release_thread()

        self._open = True
        self._beating = threading.Thread(target=beat, name="heartbeat", daemon=True)
        self._beating.start()

    def close(self) -> None:
        """For rank 0: let the others go."""
        if self._open:
            with self.exchange():
                self._open = False
                self.broadcast(None)
            self._beating.join()
