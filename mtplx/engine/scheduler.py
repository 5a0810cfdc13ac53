"""Requests, their queue and their cancellation, on the one thread that drives the engine."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from mtplx.engine.engine import Engine
from mtplx.engine.sequence import Sequence
from mtplx.stats import Piece
from mtplx.types import BusyError

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    sequence: Sequence
    deliver: Callable[[Piece | Exception], None]  # called on the engine's thread
    cancelled: bool = False


class Scheduler:
    def __init__(self, engine: Engine, parallel: int, queue_limit: int) -> None:
        self._engine, self._parallel, self._capacity = engine, parallel, parallel + queue_limit
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if sum(not j.cancelled for j in (*self.running, *self.waiting)) >= self._capacity:
                raise BusyError(
                    f"{self._capacity} requests are running or waiting. Try again shortly."
                )
            self.waiting.append(job)
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while self._schedule():
            self._advance(self._batch())

    def _schedule(self) -> bool:
        """Retire and admit jobs, sleeping while there are none. False when it is time to stop."""
        while True:
            for job in [job for job in self.running if job.cancelled or job.sequence.ended]:
                self.running.remove(job)
            with self._changed:
                self.waiting = deque(job for job in self.waiting if not job.cancelled)
                if self._stopping:
                    return False
                while self.waiting and len(self.running) < self._parallel:
                    self.running.append(self.waiting.popleft())
                if self.running:
                    return True
                self._changed.wait()

    def _batch(self) -> list[Job]:
        """Every reply that is flowing, and one prompt: the nearest to its first token."""
        prompts = [job for job in self.running if not job.sequence.decoding]
        nearest = min(prompts, key=lambda job: job.sequence.pending, default=None)
        return [job for job in self.running if job.sequence.decoding or job is nearest]

    def _advance(self, jobs: list[Job]) -> None:
        try:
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
            sequence.forget()
            while not (sequence.decoding or sequence.ended or job.cancelled):
                self._advance([job])
            if not (sequence.ended or job.cancelled):
                self._advance([job])
