"""Each round, every sequence takes its drafts from the most promising source."""

from dataclasses import replace
from typing import Protocol

import mlx.core as mx

from mtplx.engine.drafting.forced import ForcedSpans, constrain_draft
from mtplx.engine.drafting.head import HeadDrafter
from mtplx.engine.drafting.ngram import Ngrams
from mtplx.engine.drafting.policy import DraftBudget
from mtplx.engine.sequence import NO_DRAFT, AcceptResult, Draft, Sequence
from mtplx.types import FORCED, NGRAM


class Drafter(Protocol):
    def propose(self, sequences: list[Sequence], limits: list[DraftBudget]) -> list[Draft]: ...

    def commit(self, sequences: list[Sequence], verdicts: list[AcceptResult]) -> None:
        """Called once the sequences have taken their verdicts."""


class Lookup(Protocol):
    """A source that needs no model. It catches up with its sequence whenever it is asked."""

    def __init__(self, sequence: Sequence) -> None: ...

    def guess(self, sequence: Sequence, most: int) -> tuple[list[int], list[float]]:
        """Tokens, and each one's chance given those before it."""


LOOKUPS: dict[str, type[Lookup]] = {FORCED: ForcedSpans, NGRAM: Ngrams}


class Combined:
    def __init__(self, head: HeadDrafter | None) -> None:
        self.head = head

    def propose(self, sequences: list[Sequence], limits: list[DraftBudget]) -> list[Draft]:
        drafts = list(map(_look_up, sequences, limits))
        if self.head:
            rest = [
                replace(limit, depth=0) if draft.sources else limit
                for draft, limit in zip(drafts, limits, strict=True)
            ]
            guessed = self.head.propose(sequences, rest)
            drafts = [d if d.sources else g for d, g in zip(drafts, guessed, strict=True)]
        return list(map(constrain_draft, sequences, limits, drafts))

    def commit(self, sequences: list[Sequence], verdicts: list[AcceptResult]) -> None:
        if self.head:
            self.head.commit(sequences, verdicts)


def _look_up(sequence: Sequence, limit: DraftBudget) -> Draft:
    best, best_gain = NO_DRAFT, limit.head_gain
    for source, kind in LOOKUPS.items():
        if limit.lookup_depth and source in sequence.options.speculation.sources:
            if source not in sequence.drafting:
                sequence.drafting[source] = kind(sequence)
            tokens, chances = sequence.drafting[source].guess(sequence, limit.lookup_depth)
            count, gain = limit.worth(chances)
            if gain > best_gain and count >= limit.n_min:
                best, best_gain = Draft(mx.array(tokens[:count], mx.int32), (source,) * count), gain
    return best
