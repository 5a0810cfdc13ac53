"""Penalties, grammar masks and the reasoning budget. Each row sees only the tokens before it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mtplx.engine.grammar import Matcher
from mtplx.models.tokenizer import Tokenizer
from mtplx.types import OptionError, Options, Penalties

REPETITION_WINDOW = 64  # tokens, as in llama.cpp
THINKING_LOOKBACK = 8  # a template that opens the thinking block does so within this many tokens


class ReasoningState(NamedTuple):
    """Where a reply stands in its thinking block."""

    opener: int | None
    closer: tuple[int, ...]
    open: bool = False
    spent: int = 0
    closing: int = 0  # tokens of the closer written so far

    def after(self, token: int) -> "ReasoningState":
        if not self.open:
            return self._replace(open=token == self.opener)
        closing = self.closing + 1 if token == self.closer[self.closing] else 0
        if closing == len(self.closer):
            return self._replace(open=False, closing=0)
        return self._replace(spent=self.spent + 1, closing=closing)


def thinking_after(prompt: Sequence[int], tokenizer: Tokenizer) -> ReasoningState:
    opener = tokenizer.wrapped.think_start_tokens
    state = ReasoningState(opener[0] if opener else None, tokenizer.wrapped.think_end_tokens or ())
    for token in prompt[-THINKING_LOOKBACK:]:
        state = state.after(token)
    return state._replace(spent=0)


class LogitsProcessor:
    @staticmethod
    def apply_to(options: Options) -> bool:
        return bool(
            options.grammar or options.reasoning_budget >= 0 or options.penalties != Penalties()
        )

    def __init__(
        self, options: Options, prompt: list[int], tokenizer: Tokenizer, size: int
    ) -> None:
        self._penalties, self._budget = options.penalties, options.reasoning_budget
        self._matcher = Matcher(options.grammar, tokenizer, size) if options.grammar else None
        self._thinking = thinking_after(prompt, tokenizer)
        self._recent = prompt[-REPETITION_WINDOW:]
        self._counts = np.zeros(size, np.int32)  # of each token in the reply
        self._bias = np.zeros(size, np.float32)
        for token, bias in self._penalties.logit_bias.items():
            if token >= size:
                raise OptionError(f"logit_bias names token {token}, and the model has {size}.")
            self._bias[token] = bias
        self._offsets = self._bias.copy()  # the bias less the penalties

    @property
    def constraint(self) -> Matcher | None:
        """The grammar holds for the answer, not for the thinking before it."""
        return None if self._thinking.open else self._matcher

    def advance(self, token: int) -> None:
        if self.constraint:
            self.constraint.advance(token)
        # Once a grammar holds, a marker is only more of its text.
        if not self.constraint:
            self._thinking = self._thinking.after(token)
        self._recent = [*self._recent[1 - REPETITION_WINDOW :], token]
        self._count(token, 1)

    def _count(self, token: int, change: int) -> None:
        self._counts[token] += change
        count, penalties = int(self._counts[token]), self._penalties
        self._offsets[token] = (
            self._bias[token] - count * penalties.frequency - (count > 0) * penalties.presence
        )

    def adjust(self, logits: mx.array, drafts: list[int]) -> mx.array:
        """Logits [1 + drafts, vocabulary], each row as it would be in plain decoding."""
        saved = self._thinking, self._recent, self._matcher.consumed if self._matcher else 0
        offsets, windows = [self._row()], [self._recent]
        for token in drafts:
            self.advance(token)
            offsets.append(self._row())
            windows.append(self._recent)
        for token in drafts:
            self._count(token, -1)
        self._thinking, self._recent, consumed = saved
        if self._matcher:
            self._matcher.rewind(consumed)
        logits = logits.astype(mx.float32)
        if (penalty := self._penalties.repetition) != 1:
            ids = mx.array([w + w[-1:] * (REPETITION_WINDOW - len(w)) for w in windows])
            seen = mx.take_along_axis(logits, ids, axis=1)
            lowered = mx.where(seen > 0, seen / penalty, seen * penalty)
            logits = mx.put_along_axis(logits, ids, lowered, axis=1)
        return logits + mx.array(np.stack(offsets))

    def _row(self) -> Any:
        thinking = self._thinking
        if thinking.open and 0 <= self._budget <= thinking.spent:
            row = np.full_like(self._offsets, -np.inf)
            row[thinking.closer[thinking.closing]] = 0
            return row
        if self.constraint:
            return np.where(self.constraint.allowed(), self._offsets, np.float32(-np.inf))
        return self._offsets.copy()
