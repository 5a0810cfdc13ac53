"""One pass of the target over every sequence's next tokens and its draft."""

from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

from mtplx.engine.drafting.drafter import Draft
from mtplx.engine.round.batch import ScheduledBatch
from mtplx.engine.round.image_encoder import ImageEncoder, joined
from mtplx.engine.sequence import Sequence
from mtplx.kernels.interface import Span, concatenate
from mtplx.models.target import ForwardBatch, HiddenRows, ImageEmbeddings, Target


class TargetOutput(NamedTuple):
    """One sequence's part of a pass, not yet evaluated."""

    rows: int
    logits: mx.array | None  # [1 + drafts, vocabulary]; None while some of the prompt remains
    hidden: HiddenRows | None


def verify(
    target: Target,
    batch: ScheduledBatch,
    drafts: list[Draft],
    hidden_layers: tuple[int, ...] | None,
    unread_tokens: Mapping[Sequence, mx.array],
    image_encoder: ImageEncoder,
) -> list[TargetOutput]:
    """`unread_tokens` has the next token of each sequence whose last round is still in flight."""
    tokens: list[mx.array] = []
    spans: list[Span] = []
    logit_rows: list[range] = []  # of each sequence
    embeddings: list[ImageEmbeddings] = []
    end = 0
    for (sequence, num_tokens), draft in zip(batch, drafts, strict=True):
        start, num_drafts = sequence.num_scheduled, len(draft.sources)
        if sequence in unread_tokens:
            tokens.append(unread_tokens[sequence])
        else:
            tokens.append(mx.array(sequence.tokens[start : start + num_tokens], mx.int32))
        if num_drafts:
            tokens.append(draft.tokens)
        if sequence.needs_tower:
            embeddings += image_encoder.embeddings(sequence, num_tokens, first_row=end)
        rows = num_tokens + num_drafts
        end += rows
        reaches_the_end = num_tokens >= sequence.num_pending
        logit_rows.append(range(end - num_drafts - 1, end) if reaches_the_end else range(0))
        spans.append(sequence.request.images.span(sequence.cache, start, rows))
        sequence.schedule(rows, num_drafts)
    all_logit_rows = [row for rows in logit_rows for row in rows]
    logits, hidden = target.forward(
        ForwardBatch(concatenate(tokens), spans, all_logit_rows, hidden_layers, joined(embeddings))
    )
    if len(spans) == 1:
        return [TargetOutput(end, logits, HiddenRows(hidden, 0, end) if hidden else None)]
    outputs, first_row, first_logit = [], 0, 0
    for span, own_rows in zip(spans, logit_rows, strict=True):
        own_logits = None
        if own_rows and logits is not None:
            own_logits = logits[first_logit : first_logit + len(own_rows)]
        own_hidden = HiddenRows(hidden, first_row, first_row + span.rows) if hidden else None
        outputs.append(TargetOutput(span.rows, own_logits, own_hidden))
        first_row, first_logit = first_row + span.rows, first_logit + len(own_rows)
    return outputs
