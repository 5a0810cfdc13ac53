"""What passes between the scheduler, the two halves of a round, and the output."""

from typing import NamedTuple

import mlx.core as mx

from mtplx.engine.drafting.acceptance import RoundStats
from mtplx.engine.drafting.drafter import Draft
from mtplx.engine.output.processor import RoundTokens
from mtplx.engine.sequence import Sequence
from mtplx.models.target import HiddenRows, HiddenStates
from mtplx.types import OptionError


class ScheduledSequence(NamedTuple):
    sequence: Sequence
    num_tokens: int  # of its own tokens: a chunk in prefill, and one in decoding


ScheduledBatch = list[ScheduledSequence]


class SampledTokens(NamedTuple):
    """What the target sampled for one sequence. It is still on the device."""

    tokens: mx.array  # for each row, the token to emit if the round ends at that row
    # Under rejection sampling, whether each draft is accepted. Otherwise a draft is accepted if it
    # equals the token above.
    accepted: mx.array | None = None
    logprobs: tuple[mx.array, ...] = ()  # if asked for: those of all tokens, and the best tokens

    def arrays(self) -> list[mx.array]:
        return [self.tokens, *self.logprobs] + ([] if self.accepted is None else [self.accepted])


class LaunchedSequence(NamedTuple):
    """One sequence's part of a round that has not finished."""

    sequence: Sequence
    rows: int  # of the verify pass, including the draft's
    draft: Draft
    hidden: HiddenRows | None
    sampled: SampledTokens | OptionError | None  # None while some of the prompt remains


class InFlight(NamedTuple):
    """A round that has been launched."""

    sequences: list[LaunchedSequence]
    results: list[mx.array]  # what `finish` waits for
    prompt_tokens: int  # of its chunk of prefill, if it has one
    has_decoding: bool
    started: float

    @property
    def has_prefill(self) -> bool:
        return self.prompt_tokens > 0


class StepOutput(NamedTuple):
    """What a round did for one sequence."""

    sequence: Sequence
    added: RoundTokens
    stats: RoundStats
    kept: HiddenRows | None  # the rows that were kept, which end at `num_computed`
    error: Exception | None = None  # it ends this sequence and no other

    @property
    def hidden(self) -> HiddenStates | None:
        return self.kept.states() if self.kept else None

    @classmethod
    def of_failure(cls, sequence: Sequence, error: Exception) -> "StepOutput":
        nothing = RoundTokens([], (), 0, (), None, 0.0)
        return cls(sequence, nothing, RoundStats(0, 0), None, error)
