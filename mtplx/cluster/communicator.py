"""Messages between ranks over mx.distributed, with a watchdog for ranks that stop answering."""

import contextlib
import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from mtplx.kernels.interface import release_thread, to_numpy
from mtplx.settings import parsers
from mtplx.types import ClusterError

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 120  # for one forward pass, which may be a whole prefill chunk
GRACE_SECONDS = 2  # for open requests to receive their error before the process exits
HEARTBEAT_SECONDS = 0.1  # between messages while idle
FIRST_CHUNK_BYTES = 512  # most messages fit in this, and need only one all-sum


class Communicator:
    """This process's connection to the other ranks.

    The callbacks in `on_failure` run if it is lost.
    """

    def __init__(self) -> None:
        stated = os.environ.get("MTPLX_CLUSTER_TIMEOUT", "").strip() or DEFAULT_TIMEOUT_SECONDS
        self._timeout = parsers.parse_one("MTPLX_CLUSTER_TIMEOUT", parsers.number(1), stated)
        try:
            self.group = mx.distributed.init(strict=True)
        except (RuntimeError, ValueError) as error:
            raise ClusterError(f"Cannot join the other ranks: {error}") from error
        self.rank, self.size = self.group.rank(), self.group.size()
        transports = {"MLX_HOSTFILE": "ring", "MLX_IBV_DEVICES": "jaccl", "NCCL_HOST_IP": "nccl"}
        self.transport = next(
            (transports[name] for name in transports if name in os.environ), "mpi"
        )
        self.on_failure: list[Callable[[Exception], None]] = []
        self._exchange_lock, self._failure_lock = threading.Lock(), threading.Lock()
        self._deadline: float | None = None
        self._last_exchange, self._is_open = time.monotonic(), False
        threading.Thread(target=self._watchdog, name="watchdog", daemon=True).start()

    @contextlib.contextmanager
    def exchange(self, timed: bool = True) -> Iterator[None]:
        """A context in which to evaluate anything that involves other ranks.

        An error or a timeout ends the process, because the ranks could no longer be kept in step.
        """
        with self._exchange_lock:
            self._deadline = time.monotonic() + self._timeout if timed else None
            try:
                yield
            except BaseException as error:
                self._fail(str(error) or type(error).__name__)
            self._deadline, self._last_exchange = None, time.monotonic()

    def _watchdog(self) -> None:
        while (deadline := self._deadline) is None or time.monotonic() < deadline:
            time.sleep(2 * HEARTBEAT_SECONDS)
        self._fail(f"no answer in {self._timeout:g} s, the MTPLX_CLUSTER_TIMEOUT")

    def _fail(self, cause: str) -> NoReturn:
        with self._failure_lock:
            error = ClusterError(
                f"Rank {self.rank} has lost the cluster ({cause}). Start it again."
            )
            log.error("Error: %s", error)
            for callback in self.on_failure:
                callback(error)
            time.sleep(GRACE_SECONDS if self.on_failure else 0)
            os._exit(1)  # a thread that waits inside MLX would hold up an orderly exit

    def _all_sum(self, data: bytes, size: int) -> bytes:
        """Add up `size` bytes from every rank. Where only one rank gives data, all receive it.

        It runs on the CPU's stream, because Metal aborts a command buffer that waits for a few
        seconds.
        """
        padded_size = 4 * math.ceil(size / 4)
        words = mx.array(np.frombuffer(data.ljust(padded_size, b"\0"), np.int32))
        total = mx.distributed.all_sum(words, group=self.group, stream=mx.cpu)
        return bytes(to_numpy(total))[:size]

    def broadcast(self, message: Any = None, sender: int = 0) -> Any:
        """Return the `sender` rank's JSON message. Every rank must call this."""
        body = json.dumps(message, separators=(",", ":")).encode()
        data = len(body).to_bytes(4) + body if self.rank == sender else b""
        first = self._all_sum(data[:FIRST_CHUNK_BYTES], FIRST_CHUNK_BYTES)
        end = 4 + int.from_bytes(first[:4])
        rest = (
            self._all_sum(data[FIRST_CHUNK_BYTES:], end - FIRST_CHUNK_BYTES)
            if end > FIRST_CHUNK_BYTES
            else b""
        )
        return json.loads((first + rest)[4:end])

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`.

        There is no timeout, since a rank may still be downloading or loading.
        """
        with self.exchange(timed=False):
            return [self.broadcast(value, sender) for sender in range(self.size)]

    def keep_alive(self, message: Callable[[], Any]) -> None:
        """On rank 0, broadcast `message()` regularly while idle, so that a lost rank is noticed."""

        def send_heartbeats() -> None:
            while self._is_open:
                time.sleep(HEARTBEAT_SECONDS)
                if time.monotonic() - self._last_exchange >= HEARTBEAT_SECONDS:
                    with self.exchange():
                        if self._is_open:
                            self.broadcast(message())
            release_thread()

        self._is_open = True
        self._heartbeat_thread = threading.Thread(
            target=send_heartbeats, name="heartbeat", daemon=True
        )
        self._heartbeat_thread.start()

    def close(self) -> None:
        """On rank 0, tell the other ranks to exit."""
        if self._is_open:
            with self.exchange():
                self._is_open = False
                self.broadcast(None)
            self._heartbeat_thread.join()
