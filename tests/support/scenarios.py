"""Several requests that arrive, are preempted and are cancelled at set points."""

import itertools
from dataclasses import dataclass, field

from tests.support.models import batcher_for

SEQUENCE_BYTES = 10**8
MAX_STEPS = 500


class SlotBudget:
    """A memory budget with room for a set number of sequences, whatever their lengths."""

    def __init__(self, slots):
        self.slots, self.total = slots, 10**10

    @property
    def available(self):
        return int((self.slots + 0.5) * SEQUENCE_BYTES)

    def sequence(self, tokens):
        return SEQUENCE_BYTES


@dataclass
class Client:
    prompt: list
    options: dict
    arrives_at: int = 0  # a step of the batcher
    cancels_after: int | None = None  # tokens


@dataclass
class Received:
    job: object
    pieces: list = field(default_factory=list)
    errors: list = field(default_factory=list)

    @property
    def tokens(self):
        return [token for piece in self.pieces for token in piece.tokens]

    @property
    def text(self):
        return "".join(piece.text for piece in self.pieces)


def play(model, clients, engine=None, preempt=False, **scheduler):
    """Run the clients to the end, and return what each received.

    With `preempt`, memory shrinks to one sequence for a step, as soon as two are being decoded.
    """
    jobs = [model.new_job(client.prompt, model.options(**client.options)) for client in clients]
    received = {job: Received(job) for job in jobs}
    memory, slots = SlotBudget(len(jobs)), len(jobs)
    batcher = batcher_for(
        model, engine=engine, memory=memory, **{"max_running": slots, **scheduler}
    )
    last_arrival = max(client.arrives_at for client in clients)
    for step in itertools.count():
        assert step < MAX_STEPS, "the batcher makes no progress"
        for client, job in zip(clients, jobs, strict=True):
            if client.arrives_at == step:
                batcher.add(job)
            if client.cancels_after and len(received[job].tokens) >= client.cancels_after:
                job.is_cancelled = True
        if batcher.is_idle and step >= last_arrival:
            break
        decoding = [job.sequence for job in jobs if job.sequence.is_decoding and not job.has_ended]
        if preempt:
            memory.slots = 1 if len(decoding) > 1 else slots
        for job, event in batcher.step():
            assert not received[job].errors, "something was sent after an error"
            if isinstance(event, Exception):
                received[job].errors.append(event)
            else:
                received[job].pieces.append(event)
        if preempt and any(sequence in batcher.waiting for sequence in decoding):
            preempt, memory.slots = False, slots
    assert not preempt, "no reply was preempted"
    assert_holds_nothing(batcher.engine)
    assert not (batcher.running or batcher.waiting)
    return list(received.values())


def assert_holds_nothing(engine):
    assert not engine.drafters._attached
    assert not any(drafter.states for drafter in engine.drafters._drafters.values())
