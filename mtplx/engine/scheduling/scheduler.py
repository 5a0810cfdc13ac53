"""Requests, their queue and their cancellation, on the one thread that drives the engine."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mtplx.engine.caching.budget import MemoryBudget
from mtplx.engine.round.engine import Engine
from mtplx.engine.sequence import Sequence
from mtplx.stats import Piece
from mtplx.types import BusyError

log = logging.getLogger(__name__)

HEADROOM = 512  # tokens that each reply is expected to grow by, when another is let in
REVIEW_ROUNDS = 8


@dataclass(eq=False)
class Job:
    sequence: Sequence
    deliver: Callable[[Piece | Exception], None]  # called on the engine's thread
    cancelled: bool = False


class IdleUnload(NamedTuple):
    """What to do when no request has come for a while, and when one does."""

    seconds: float
    unload: Callable[[], None]
    reload: Callable[[], None]


class Scheduler:
    """When memory is short it evicts prefixes, then makes requests wait."""

    def __init__(
        self,
        engine: Engine,
        budget: MemoryBudget,
        parallel: int,
        queue_limit: int,
        rest: IdleUnload | None = None,
    ) -> None:
        self._engine, self._budget, self._rest = engine, budget, rest
        self._parallel, self._capacity = parallel, parallel + queue_limit
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._changed = threading.Condition()
        self._stopping, self._loaded = False, True
        self._fatal: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    def gauges(self) -> dict[str, int]:
        prefixes = self._engine.prefixes
        return {
            "requests_running": len(self.running),
            "requests_waiting": len(self.waiting),
            "model_loaded": int(self._loaded),
            "memory_budget_bytes": self._budget.total,
            "sequence_bytes": self._memory_for(self.running),
            "prefix_cache_bytes": prefixes.used if prefixes else 0,
            "disk_cache_bytes": prefixes.disk.used if prefixes and prefixes.disk else 0,
        }

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._fatal:
                raise self._fatal
            if (
                sum(not (j.cancelled or j.sequence.ended) for j in (*self.running, *self.waiting))
                >= self._capacity
            ):
                raise BusyError(
                    f"{self._capacity} requests are running or waiting. Try again shortly."
                )
            self.waiting.append(job)
            self._changed.notify()

    def abandon(self, error: Exception) -> None:
        """Fail every request, now and from now on. The engine's thread may be stuck."""
        with self._changed:
            self._fatal = error
            for job in (*self.running, *self.waiting):
                job.sequence.error = error
                job.deliver(error)

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        for turn in itertools.count():
            # Most rounds change nothing here, and a budget's slack covers a few rounds' growth.
            if self.waiting or self._stopping or not self.running or turn % REVIEW_ROUNDS == 0:
                if not self._await_jobs():
                    break
                self._admit()
            if self.running:
                self._advance(self._batch())
            for job in [job for job in self.running if job.cancelled or job.sequence.ended]:
                self._release(job)
        self._engine.leave_thread()

    def _await_jobs(self) -> bool:
        """False when it is time to stop."""
        while True:
            patience = self._rest.seconds if self._rest and self._loaded else None
            with self._changed:
                if self._changed.wait_for(
                    lambda: self.running or self.waiting or self._stopping, patience
                ):
                    return not self._stopping
            assert self._rest
            self._rest.unload()
            self._loaded = False
            log.info("Idle for %g s: unloaded the model", self._rest.seconds)

    def _memory_for(self, jobs: list[Job], ahead: int = 0) -> int:
        return sum(
            self._budget.sequence(len(job.sequence.tokens) + min(ahead, job.sequence.room))
            for job in list(jobs)
        )

    def _admit(self) -> None:
        room = self._budget.caches
        while len(self.running) > 1 and self._memory_for(self.running) > room:
            self._release(youngest := self.running[-1])  # it goes on later, from its tokens
            with self._changed:
                self.waiting.appendleft(youngest)
        with self._changed:
            self.waiting = deque(job for job in self.waiting if not job.cancelled)
            while self.waiting and len(self.running) < self._parallel:
                if (
                    self.running
                    and self._memory_for([*self.running, self.waiting[0]], HEADROOM) > room
                ):
                    break
                self.running.append(self.waiting.popleft())
        if self._engine.prefixes:
            self._engine.prefixes.shrink(max(0, room - self._memory_for(self.running)))

    def _release(self, job: Job) -> None:
        """Even a cancelled prefill leaves its progress, so that a retry gets further."""
        with self._changed:
            self.running.remove(job)
        try:
            self._engine.cache_prefix(job.sequence)
        except Exception:
            log.exception("A prompt could not be cached")
        job.sequence.free_caches()

    def _batch(self) -> list[Job]:
        """Every reply that is flowing, and one prompt: the nearest to its first token."""
        prompts = [job for job in self.running if not job.sequence.decoding]
        nearest = min(prompts, key=lambda job: job.sequence.pending, default=None)
        return [job for job in self.running if job.sequence.decoding or job is nearest]

    def _advance(self, jobs: list[Job]) -> None:
        try:
            if self._rest and not self._loaded:
                self._rest.reload()
                self._loaded = True
            pieces = self._engine.step([job.sequence for job in jobs])
        except Exception as error:
            self._isolate(jobs, error)
            return
        for job, piece in zip(jobs, pieces, strict=True):
            if job.sequence.error or piece.tokens:
                job.deliver(job.sequence.error or piece)

    def _isolate(self, jobs: list[Job], error: Exception) -> None:
        """A failed round leaves every cache in doubt. Each job is rebuilt and takes a round alone,
        so that only the one at fault fails."""
        if len(jobs) == 1:
            log.error("A request failed", exc_info=error)
            jobs[0].sequence.error = error
            jobs[0].deliver(error)
            return
        for job in jobs:
            sequence = job.sequence
            sequence.free_caches()
            while not (sequence.decoding or sequence.ended or job.cancelled):
                self._advance([job])
            if not (sequence.ended or job.cancelled):
                self._advance([job])
