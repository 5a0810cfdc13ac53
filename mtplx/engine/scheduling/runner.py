"""One model's part of the engine thread: its waiting requests, and its batcher if it is loaded."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from mtplx.engine.caching.budget import MemoryBudget
from mtplx.engine.job import Job
from mtplx.engine.round.engine import Engine
from mtplx.engine.scheduling.batcher import Batcher, Update
from mtplx.engine.scheduling.residency import Demand
from mtplx.engine.scheduling.scheduler import Scheduler, default_chunk_tokens, expected_bytes

log = logging.getLogger(__name__)


class ModelSource(Protocol):
    """A model that can be loaded and unloaded any number of times."""

    @property
    def name(self) -> str: ...

    @property
    def budget(self) -> MemoryBudget | None:
        """What the model would have alone. It is None until the first load."""

    @property
    def weight_bytes(self) -> int:
        """What unloading frees. It is an estimate until the first load."""

    def load(self) -> Engine: ...

    def unload(self) -> None: ...


class ModelRunner:
    """Only the engine's thread changes it."""

    def __init__(self, source: ModelSource, max_running: int) -> None:
        self.source, self.max_running = source, max_running
        self.batcher: Batcher | None = None
        self.waiting: dict[Job, float] = {}  # not given to the batcher yet, by time of arrival
        self.loads: dict[Future[None], float] = {}  # callers that wait for the model to be loaded
        # It was loaded for a request that is still being prepared, and counts as running.
        self.is_reserved = False
        self.last_used = self._running_since = time.monotonic()
        self.seconds_used = 0.0  # its share of the thread's time, while several models run
        self.unloads_when_idle = False

    @property
    def is_running(self) -> bool:
        return bool(self.batcher and not self.batcher.is_idle)

    @property
    def has_waiting(self) -> bool:
        return bool(self.waiting or self.loads)

    @property
    def is_idle(self) -> bool:
        return not (self.is_running or self.has_waiting or self.is_reserved)

    @property
    def prefix_bytes(self) -> int:
        """With the vision tower and its embeddings, which are dropped as freely."""
        batcher = self.batcher
        return batcher.engine.cached_bytes if batcher else 0

    @property
    def sequence_bytes(self) -> int:
        batcher, budget = self.batcher, self.source.budget
        if not (batcher and budget):
            return 0
        return sum(budget.sequence(len(sequence.tokens)) for sequence in list(batcher.running))

    def demand(self) -> Demand:
        self.waiting = {job: at for job, at in self.waiting.items() if not job.is_cancelled}
        arrivals = [*self.waiting.values(), *self.loads.values()]
        if self.is_reserved and arrivals:
            arrivals.append(self._running_since)  # the request keeps the place that its load had
        taken = self.batcher.jobs if self.batcher else []
        return Demand(
            weights=self.source.weight_bytes,
            is_loaded=self.batcher is not None,
            running_since=self._running_since if self.is_running or self.is_reserved else None,
            running_bytes=self._bytes_for(taken),
            waiting_since=min(arrivals, default=None),
            wanted_bytes=self._bytes_for([*taken, *self.waiting]),
            prefix_bytes=self.prefix_bytes,
            last_used=self.last_used,
        )

    def _bytes_for(self, jobs: list[Job]) -> int:
        budget = self.source.budget
        if not budget:
            return 0
        sequences = [job.sequence for job in jobs[: self.max_running]]
        return min(budget.caches, expected_bytes(budget, sequences))

    def load(self) -> Batcher:
        if not self.batcher:
            engine = self.source.load()
            chunk_tokens = default_chunk_tokens(engine.model.platform)
            self.batcher = Batcher(
                engine, Scheduler(chunk_tokens, self.max_running, self.source.budget)
            )
        self.last_used = time.monotonic()
        return self.batcher

    def admit(self) -> list[Update]:
        """Load the model, and start its waiting jobs. Returns those that have failed."""
        if not (self.is_running or self.is_reserved):
            self._running_since = min([*self.waiting.values(), *self.loads.values()])
        try:
            batcher = self.load()
        except Exception as error:
            return self._fail_waiting(error)
        jobs, loads, self.waiting, self.loads = self.waiting, self.loads, {}, {}
        for job in jobs:
            batcher.add(job)
        self.is_reserved = not jobs
        for load in loads:
            load.set_result(None)
        return []

    def _fail_waiting(self, error: Exception) -> list[Update]:
        jobs, loads, self.waiting, self.loads = self.waiting, self.loads, {}, {}
        for load in loads:
            load.set_exception(error)
        for job in jobs:
            job.error = error
        return [Update(job, error) for job in jobs]

    def step(self) -> list[Update]:
        return self._timed(Batcher.step)

    def drain(self) -> list[Update]:
        """Finish the round in flight, so that the device is free for another model."""
        return self._timed(Batcher.drain) if self.is_running else []

    def _timed(self, action: Callable[[Batcher], list[Update]]) -> list[Update]:
        assert self.batcher
        started = time.monotonic()
        updates = action(self.batcher)
        self.last_used = time.monotonic()
        self.seconds_used += self.last_used - started
        return updates

    def limit_caches(self, limit: int) -> None:
        """A running model's scheduler applies the limit. An idle one has only cached prefixes."""
        if budget := self.source.budget:
            budget.cache_limit = limit
        if self.batcher and self.batcher.is_idle:
            self.batcher.engine.fit_in(limit)
        elif self.batcher:
            self.batcher.schedule_again()

    def unload(self, why: str) -> None:
        """Its unfinished jobs wait again, and later go on with the same text. Drain it first."""
        assert self.batcher
        unfinished = dict.fromkeys(self.batcher.preempt_all(), self._running_since)
        self.waiting, self.batcher = unfinished | self.waiting, None
        self.is_reserved = self.unloads_when_idle = False
        try:
            self.source.unload()
        except Exception:  # the thread must live on, or every later request would hang
            log.exception("%s could not be unloaded", self.source.name)
        else:
            log.info("%s: unloaded the model %s", why, self.source.name)

    def close(self) -> None:
        if not self.batcher:
            return
        self.batcher.drain()
        self.batcher.release_ended()  # a reply that has just ended is still worth caching
        self.batcher.close()
        if prefix_cache := self.batcher.engine.prefix_cache:
            prefix_cache.close()
        if idle_work := self.batcher.engine.idle_work:
            idle_work.close()
