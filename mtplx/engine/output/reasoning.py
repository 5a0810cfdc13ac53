"""Whether a reply is inside its reasoning block."""

from collections.abc import Sequence
from typing import NamedTuple

from mtplx.models.tokenizer import Tokenizer

LOOKBACK_TOKENS = 8  # a template that opens the reasoning block does so within this many tokens


class ReasoningState(NamedTuple):
    start_token: int | None  # None once no block can be opened any more
    end_tokens: tuple[int, ...]
    is_open: bool = False
    num_tokens: int = 0  # written inside the block, which the reasoning budget limits
    num_end_tokens: int = 0  # how many of `end_tokens` have just been written

    def after(self, token: int) -> "ReasoningState":
        if not self.is_open:
            return self._replace(is_open=True) if token == self.start_token else self
        is_next_end_token = token == self.end_tokens[self.num_end_tokens]
        num_end_tokens = self.num_end_tokens + 1 if is_next_end_token else 0
        if num_end_tokens == len(self.end_tokens):
            return self._replace(is_open=False, num_end_tokens=0)
        return self._replace(num_tokens=self.num_tokens + 1, num_end_tokens=num_end_tokens)


def state_after_prompt(
    prompt: Sequence[int], tokenizer: Tokenizer, has_grammar: bool = False
) -> ReasoningState:
    start = tokenizer.wrapped.think_start_tokens
    state = ReasoningState(start[0] if start else None, tokenizer.wrapped.think_end_tokens or ())
    for token in prompt[-LOOKBACK_TOKENS:]:
        state = state.after(token)
    # A grammar holds for all that is outside the reasoning, and there a marker is only more text.
    return state._replace(num_tokens=0, start_token=None if has_grammar else state.start_token)
