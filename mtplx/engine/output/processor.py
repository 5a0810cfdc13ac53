"""Turns a sequence's tokens into text and statistics. It never touches an array."""

from typing import NamedTuple

from mtplx.engine.output.reasoning import state_after_prompt
from mtplx.engine.output.text import Detokenizer, StopStrings
from mtplx.engine.request import Request
from mtplx.models.tokenizer import Tokenizer
from mtplx.stats import Logprob, Piece, Result, Stats
from mtplx.types import FinishReason


class RoundTokens(NamedTuple):
    """What one round added to a reply."""

    tokens: list[int]
    draft_sources: tuple[str, ...]  # of each draft token that was verified
    accepted: int  # how many of `tokens`, from the first, were drafts
    logprobs: tuple[Logprob, ...]
    finish_reason: FinishReason | None
    time: float


class OutputProcessor:
    """`append` is quick, and is called as soon as a round ends. `take_pieces` does the rest of the
    work, and can wait until the device has been given the next round."""

    def __init__(self, request: Request, tokenizer: Tokenizer, stats: Stats) -> None:
        options = request.options
        self.stats = stats
        self.reasoning = state_after_prompt(request.prompt, tokenizer, bool(options.grammar))
        self.result: Result | None = None
        self._end_tokens = request.end_tokens
        self._detokenizer = Detokenizer(tokenizer, request.prompt)
        self._stop_strings = StopStrings(options.stop)
        self._started: float | None = None
        # Each round, and for each of its tokens whether it is part of the reasoning.
        self._unprocessed: list[tuple[RoundTokens, list[bool]]] = []
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._logprobs: list[Logprob] = []

    def start(self, time: float, cached_tokens: int) -> None:
        """Prefill begins, after any wait in a queue. It may begin again after a preemption."""
        if self._started is None:
            self._started = time
        if not self._tokens:
            self.stats.cached_tokens = cached_tokens

    def append(self, added: RoundTokens) -> None:
        in_reasoning = []
        for token in added.tokens:
            in_reasoning.append(self.reasoning.is_open)
            self.reasoning = self.reasoning.after(token)
        self._unprocessed.append((added, in_reasoning))

    def take_pieces(self) -> list[Piece]:
        """A piece for each round since the last call. Tokens after a stop string are dropped."""
        unprocessed, self._unprocessed = self._unprocessed, []
        return [self._process(*each) for each in unprocessed if not self.result]

    def _process(self, added: RoundTokens, in_reasoning: list[bool]) -> Piece:
        texts, stop_strings = [], self._stop_strings
        for token, is_reasoning in zip(added.tokens, in_reasoning, strict=True):
            texts.append(self._text_of(token, is_reasoning))
            if stop_strings.matched:
                break
        if added.finish_reason and not stop_strings.matched:
            texts[-1] += stop_strings.add(self._detokenizer.flush()) + stop_strings.flush()
        finish_reason = "stop" if stop_strings.matched else added.finish_reason
        tokens, logprobs = added.tokens[: len(texts)], added.logprobs[: len(texts)]
        accepted = min(added.accepted, len(tokens))
        self._tokens += tokens
        self._texts += texts
        self._logprobs += logprobs
        self._count(added, len(tokens), accepted)
        if finish_reason:
            self.result = Result(
                text="".join(self._texts),
                tokens=self._tokens,
                finish_reason=finish_reason,
                stats=self.stats,
                stop_string=stop_strings.matched,
                logprobs=self._logprobs,
            )
        return Piece(
            text="".join(texts),
            tokens=tuple(tokens),
            drafted=accepted,
            drafted_length=sum(map(len, texts[:accepted])),
            logprobs=logprobs,
            result=self.result,
        )

    def _text_of(self, token: int, is_reasoning: bool) -> str:
        if token in self._end_tokens:
            return ""
        text = self._detokenizer.add(token)
        if not is_reasoning:
            return self._stop_strings.add(text)
        # A stop string ends the answer, not the reasoning before it.
        self.stats.reasoning_tokens += 1
        return self._stop_strings.flush() + text

    def _count(self, added: RoundTokens, emitted: int, accepted: int) -> None:
        assert self._started is not None
        stats, elapsed = self.stats, added.time - self._started
        if stats.generated_tokens:
            stats.decode_tokens += emitted
            stats.decode_s = elapsed - stats.ttft_s
        else:
            stats.ttft_s = elapsed
        stats.generated_tokens += emitted
        stats.count_round(added.draft_sources, accepted)
