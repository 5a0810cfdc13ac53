"""Drafts from a grammar: the spans where it allows only one continuation."""

from dataclasses import dataclass

import mlx.core as mx

from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.drafting.drafter import Draft, Guess, LookupDrafter
from mtplx.engine.grammar import Matcher
from mtplx.engine.sequence import Sequence

DECAY = 0.97  # for each trial of a grammar that is only for drafts


@dataclass
class DraftGrammarState:
    """Follows a grammar that is only for drafts. A reply may leave it and enter it again."""

    matcher: Matcher | None
    num_read: int
    hits: float = 4.0
    trials: float = 4.2

    def read(self, matcher: Matcher, tokens: list[int]) -> None:
        for token in tokens[self.num_read :]:
            if matcher.consumed and (forced := matcher.forced()):
                self.hits = DECAY * self.hits + (1 if forced[0] == token else 0)
                self.trials = DECAY * self.trials + 1
            if not matcher.advance(token):
                matcher.rewind(0)
                matcher.advance(token)
        self.num_read = len(tokens)


class ForcedSpanDrafter(LookupDrafter[DraftGrammarState]):
    def new_state(self, sequence: Sequence) -> DraftGrammarState:
        grammar, matcher = sequence.request.options.speculation.grammar, None
        if grammar:
            matcher = Matcher(grammar, self.model.tokenizer, self.model.vocabulary_size)
        return DraftGrammarState(matcher, len(sequence.request.prompt))

    def guess(self, sequence: Sequence, state: DraftGrammarState, max_tokens: int) -> Guess:
        if constraint := _constraint_of(sequence):
            tokens = constraint.forced()[:max_tokens]
            return tokens, [1.0] * len(tokens)
        if state.matcher is None:
            return [], []
        state.read(state.matcher, sequence.tokens)
        tokens = state.matcher.forced()[:max_tokens] if state.matcher.consumed else []
        return tokens, [state.hits / state.trials] * len(tokens)

    def revise(self, sequence: Sequence, budget: DraftBudget, draft: Draft) -> Draft:
        """Cut a draft where the output's grammar forbids it, and go on with what that forces.

        This waits for a head's tokens, but the grammar's masks need them on the host anyway.
        Rejection sampling needs its drafts exactly as they were sampled, so those are left alone.
        """
        constraint = _constraint_of(sequence)
        if not (constraint and budget.lookup_depth) or draft.distributions is not None:
            return draft
        guesses = draft.read(self.model.platform.device)
        tokens, kept = constraint.constrain_draft(guesses, budget.lookup_depth)
        sources = draft.sources[:kept] + (self.source,) * (len(tokens) - kept)
        return draft._replace(
            tokens=mx.array(tokens, mx.int32), sources=sources, host_tokens=tokens
        )


def _constraint_of(sequence: Sequence) -> Matcher | None:
    return sequence.logits_processor.constraint if sequence.logits_processor else None
