"""One pass of the target over every sequence's pending tokens and drafts."""

from typing import NamedTuple

import mlx.core as mx

from mtplx.engine.drafting.policy import DraftBudget
from mtplx.engine.sequence import Draft, Sequence
from mtplx.models.target import HiddenStates, Segment, Target


class TargetOutput(NamedTuple):
    """One sequence's part of a pass, not yet evaluated."""

    features: HiddenStates
    logits: mx.array | None  # [1 + drafts, vocabulary]; None until the prompt is all in


def verify(
    target: Target,
    sequences: list[Sequence],
    limits: list[DraftBudget],
    drafts: list[Draft],
    taps: tuple[int, ...],
) -> list[TargetOutput]:
    tokens, segments, scored, end = [], [], [], 0
    for sequence, limit, draft in zip(sequences, limits, drafts, strict=True):
        fed = sequence.tokens[sequence.cached : sequence.cached + limit.feed]
        tokens.append(mx.array(fed, mx.int32))
        if drafted := len(draft.sources):
            tokens.append(draft.tokens)
            sequence.cache.begin()
        segments.append(Segment(sequence.cache, len(fed) + drafted))
        end += len(fed) + drafted
        scored.append(range(end - drafted - 1 if len(fed) == sequence.pending else end, end))
    features = target.forward(mx.concatenate(tokens), segments, taps)
    if wanted := [row for rows in scored for row in rows]:
        hidden = features.hidden
        logits = target.logits(hidden if len(wanted) == end else hidden[mx.array(wanted)])
    verified, first = [], 0
    for segment, rows in zip(segments, scored, strict=True):
        own = features.rows(rows.stop - segment.rows, rows.stop)
        verified.append(TargetOutput(own, logits[first : first + len(rows)] if rows else None))
        first += len(rows)
    return verified
