"""Drafts from a grammar: wherever only one continuation is legal."""

import mlx.core as mx

from mtplx.engine.drafting.policy import DraftBudget
from mtplx.engine.sequence import Draft, Sequence
from mtplx.kernels.interface import to_list
from mtplx.types import FORCED


class ForcedSpans:
    """Follows the constraint, or a grammar for drafts, which a reply may leave and re-enter."""

    def __init__(self, sequence: Sequence) -> None:
        self._seen = sequence.stats.prompt_tokens
        if sequence.draft_matcher:
            sequence.draft_matcher.rewind(0)
        self._hits, self._tries = 4.0, 4.2

    def guess(self, sequence: Sequence, most: int) -> tuple[list[int], list[float]]:
        if sequence.rules and sequence.rules.constraint:
            tokens = sequence.rules.constraint.forced()[:most]
            return tokens, [1.0] * len(tokens)
        matcher = sequence.draft_matcher
        if matcher is None:
            return [], []
        for token in sequence.tokens[self._seen :]:
            if matcher.consumed and (forced := matcher.forced()):
                self._hits = 0.97 * self._hits + (forced[0] == token)
                self._tries = 0.97 * self._tries + 1
            if not matcher.advance(token):
                matcher.rewind(0)
                matcher.advance(token)
        self._seen = len(sequence.tokens)
        tokens = matcher.forced()[:most] if matcher.consumed else []
        return tokens, [self._hits / self._tries] * len(tokens)


def constrain_draft(sequence: Sequence, limit: DraftBudget, draft: Draft) -> Draft:
    """Cut a draft where a constraining grammar forbids it, and go on with what that forces.

    Rejection sampling needs its drafts exactly as they were drawn, so those are left alone.
    """
    matcher = sequence.rules and sequence.rules.constraint
    wanted = FORCED in sequence.options.speculation.sources and limit.lookup_depth
    if not (matcher and wanted) or draft.distributions is not None:
        return draft
    tokens, kept = matcher.constrain_draft(to_list(draft.tokens), limit.lookup_depth)
    sources = draft.sources[:kept] + (FORCED,) * (len(tokens) - kept)
    return draft._replace(tokens=mx.array(tokens, mx.int32), sources=sources)
