"""Continuous batching: the loop that drives a scheduler and an engine, on the caller's thread."""

import logging
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import NamedTuple

from mtplx.engine.job import Job
from mtplx.engine.round.batch import InFlight, ScheduledBatch, ScheduledSequence, StepOutput
from mtplx.engine.round.engine import Engine
from mtplx.engine.scheduling.scheduler import Scheduler, default_chunk_tokens
from mtplx.engine.scheduling.time_sharing import PrefillPacer
from mtplx.engine.sequence import Sequence
from mtplx.stats import Piece, Result

log = logging.getLogger(__name__)

MASK_WAIT_SECONDS = 0.01  # after which `step` returns, so that its caller can add jobs
MAX_UNATTRIBUTED_FAULTS = 3  # steps in a row that fail with no request to blame
# A reply that runs alone is scheduled again after this many tokens, which its share of the memory
# has room for. Only the memory that it leaves to the prefix cache can have changed by then.
SCHEDULE_TOKENS = 16


class Update(NamedTuple):
    job: Job
    event: Piece | Exception


def raise_failures(updates: list[Update]) -> None:
    """For a caller that cannot go on once any job has failed."""
    for _, event in updates:
        if isinstance(event, Exception):
            raise event


class Batcher:
    """On an asynchronous device, a round stays in flight between calls of `step`. So detokenizing,
    and whatever the caller does with the text, happen while the device works."""

    def __init__(
        self,
        engine: Engine,
        scheduler: Scheduler | None = None,
        on_step: Callable[[StepOutput], None] | None = None,
        paces_prefill: bool = True,
    ) -> None:
        """`on_step` sees each sequence's part of each round. If nobody reads the replies as they
        come, prefill need not be paced, and the batch fills sooner."""
        self.engine, self._on_step = engine, on_step
        self._scheduler = scheduler or Scheduler(default_chunk_tokens(engine.model.platform))
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self._jobs: dict[Sequence, Job] = {}
        self._in_flight: InFlight | None = None
        # The sequences of a round that failed. Each runs alone in turn, to find the one at fault.
        self._suspects: list[Sequence] = []
        self._failures: list[Update] = []
        self._unattributed_faults = 0
        self._repeats_until = 0  # the length up to which a lone reply's last schedule holds
        self._pacer, self._paces_prefill = PrefillPacer(), paces_prefill

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    @property
    def jobs(self) -> list[Job]:
        return list(self._jobs.values())

    def add(self, job: Job) -> None:
        self._jobs[job.sequence] = job
        self.waiting.append(job.sequence)

    def schedule_again(self) -> None:
        """The memory budget has changed."""
        self._repeats_until = 0

    def step(self) -> list[Update]:
        """Advance by about one round. Returns the new pieces of text, and the jobs that failed.

        It raises only if the engine cannot go on, whichever jobs it has.
        """
        return self._guarded(self._advance)

    def drain(self) -> list[Update]:
        """Finish the round in flight, and launch no other."""
        return self._guarded(self._finish)

    def stream(self, job: Job) -> Iterator[Piece]:
        """Run until idle, and yield one job's pieces."""
        self.add(job)
        try:
            while not self.is_idle:
                for owner, event in self.step():
                    if owner is not job:
                        continue
                    if isinstance(event, Exception):
                        raise event
                    yield event
        finally:
            self.close()

    def generate(self, job: Job) -> Result:
        *_, last = self.stream(job)
        assert last.result
        return last.result

    def preempt_all(self) -> list[Job]:
        """Give up the unfinished jobs, which any engine of this model can resume. Drain first."""
        self.release_ended()
        for sequence in self.running:
            self.engine.cache_prefix(sequence)
        jobs = self.jobs
        self.close()
        return jobs

    def close(self) -> None:
        """Drop every job without caching it."""
        for sequence in self._jobs:
            self._release(sequence)
        self.running, self.waiting, self._jobs, self._in_flight = [], [], {}, None
        self._suspects = []

    def _guarded(self, action: Callable[[], None]) -> list[Update]:
        try:
            action()
        except Exception as error:
            self._recover(error)
        else:
            self._unattributed_faults = 0
        updates = []
        for sequence, job in self._jobs.items():
            try:
                updates += [Update(job, piece) for piece in job.output.take_pieces()]
                if job.output.result:  # a stop string only shows in the text
                    sequence.undo_round_ahead()
            except Exception as error:
                self._fail(sequence, error)
        failures, self._failures = self._failures, []
        return updates + failures

    def _advance(self) -> None:
        previous = self._in_flight
        if previous and not self.engine.can_run_ahead(previous):
            self._finish()
            # A first or a last token should not wait for the next launch.
            if previous.has_prefill or any(s.finish_reason for s in self.running):
                return
        self.release_ended()
        batch = self._next_batch()
        if not (batch or self._in_flight):
            self._wait_for_a_mask()
        launched = self.engine.launch(batch, self._in_flight) if batch else None
        self._finish()
        self._in_flight = launched
        if not self.engine.device.is_asynchronous:
            self._finish()

    def _wait_for_a_mask(self) -> None:
        if masks := [s.background_mask for s in self.running if s.background_mask]:
            futures.wait(masks, MASK_WAIT_SECONDS, futures.FIRST_COMPLETED)

    def _next_batch(self) -> ScheduledBatch:
        """Follow the scheduler. The batch is empty if the round in flight must finish first."""
        if len(self.running) == 1 and not self.waiting and self._repeats(self.running[0]):
            return [ScheduledSequence(self.running[0], 1)]
        while True:
            paused = [sequence for sequence in self.running if not self._may_run(sequence)]
            plan = self._scheduler.schedule(
                [sequence for sequence in self.running if sequence not in paused],
                [sequence for sequence in self.waiting if self._may_run(sequence)],
                self._pacer.max_tokens if self._paces_prefill else None,
            )
            # MLX holds the host up while it dispatches a long pass. That would delay the tokens in
            # flight, and count as their time.
            has_prefill = not all(sequence.is_decoding for sequence, _ in plan.batch)
            if self._in_flight and (plan.preempted or plan.to_attach or has_prefill):
                return []
            kept_waiting = [s for s in self.waiting if s not in plan.running]
            self.running, self.waiting = paused + plan.running, plan.preempted + kept_waiting
            for sequence in plan.preempted:
                self.engine.cache_prefix(sequence)
                self._release(sequence)
            if plan.free_bytes is not None:
                self.engine.fit_in(plan.free_bytes, plan.running)
            if not plan.to_attach:
                is_lone = len(self.running) == len(plan.batch) == 1 and not has_prefill
                self._repeats_until = (
                    len(self.running[0].tokens) + SCHEDULE_TOKENS if is_lone else 0
                )
                return plan.batch
            self._attach(plan.to_attach)

    def _repeats(self, sequence: Sequence) -> bool:
        is_recent = len(sequence.tokens) < self._repeats_until
        can_decode = sequence.can_decode and sequence.remaining_tokens > 0
        return is_recent and can_decode and self._may_run(sequence)

    def _may_run(self, sequence: Sequence) -> bool:
        if sequence.finish_reason or self._jobs[sequence].has_ended:
            return False
        return not self._suspects or sequence is self._suspects[0]

    def _attach(self, sequence: Sequence) -> None:
        started = self.engine.clock()
        try:
            self.engine.attach(sequence)
        except Exception as error:
            self._fail(sequence, error)
            return
        self._jobs[sequence].output.start(started, cached_tokens=sequence.num_computed)
        if sequence.num_computed:
            self._pacer.record_prefill_work(self.engine.clock() - started)

    def _finish(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if not in_flight:
            return
        for output in self.engine.finish(in_flight):
            try:
                self._take(output)
            except Exception as error:  # the other sequences have committed their tokens
                self._fail(output.sequence, error)
        seconds = self.engine.last_round_seconds
        self._pacer.record_round(seconds, in_flight.prompt_tokens, in_flight.has_decoding)
        decoded = [] if in_flight.has_prefill else in_flight.sequences
        if self._suspects and [each.sequence for each in decoded] == self._suspects[:1]:
            del self._suspects[0]  # it has decoded a round alone

    def _take(self, output: StepOutput) -> None:
        sequence, job = output.sequence, self._jobs[output.sequence]
        if job.error:  # this round was launched before the job failed
            return
        if self._on_step:
            self._on_step(output)
        if output.error:
            self._fail(sequence, output.error)
        elif output.added.tokens:
            job.output.append(output.added)
        else:
            job.output.note_prefill(output.added.time, sequence.num_computed, len(sequence.tokens))
            if sequence.num_computed in sequence.snapshot_positions:
                self.engine.cache_prefix(sequence)

    def release_ended(self) -> None:
        """A job is released once its last piece has been taken, and none of its rounds is in
        flight. Even a cancelled prefill is cached, so that a retry gets further."""
        for sequence, job in list(self._jobs.items()):
            if not job.has_ended or self._is_in_flight(sequence):
                continue
            if not job.error:
                self.engine.cache_prefix(sequence)
            self._release(sequence)
            del self._jobs[sequence]
            for queue in (self.running, self.waiting, self._suspects):
                if sequence in queue:
                    queue.remove(sequence)

    def _release(self, sequence: Sequence) -> None:
        try:
            self.engine.release(sequence)
        except Exception:
            log.exception("A request's caches could not be freed")

    def _is_in_flight(self, sequence: Sequence) -> bool:
        launched = self._in_flight.sequences if self._in_flight else []
        return any(each.sequence is sequence for each in launched)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        job = self._jobs[sequence]
        if not (job.output.result or job.error):
            job.error = error
            self._failures.append(Update(job, error))

    def _recover(self, error: Exception) -> None:
        """A failed round leaves every cache in doubt. If it had several sequences, each is rebuilt
        from its tokens and decodes a round alone, so that only the one at fault fails."""
        self._in_flight = None
        # A sequence that has just ended may have been in the round too, and be the one at fault.
        was_alone = len(self.running or self.waiting) == 1 or bool(self._suspects)
        suspects = [s for s in self.running or self.waiting if self._may_run(s)]
        for sequence in self.running:
            self._release(sequence)
        self.running, self.waiting = [], self.running + self.waiting
        if suspects and was_alone:
            self._fail(suspects[0], error)
        elif suspects:
            log.error("A round failed, so its requests are tried one at a time", exc_info=error)
            self._suspects = suspects
        else:
            log.error("A round failed after its requests had ended", exc_info=error)
            self._unattributed_faults += 1
            if self._unattributed_faults >= MAX_UNATTRIBUTED_FAULTS:
                raise error
