"""One generation in progress, and what passes between the stages of a round."""

import secrets
import time
from typing import Any, NamedTuple

import mlx.core as mx

from mtplx.engine.grammar import Matcher
from mtplx.engine.logits_processor import LogitsProcessor, thinking_after
from mtplx.engine.output.text import Detokenizer, StopStrings
from mtplx.kernels.sampling import SamplingParams, noise_key
from mtplx.models.layers.caches import ModelCache
from mtplx.models.loader import LoadedModel
from mtplx.models.target import HiddenStates
from mtplx.stats import Logprob, Piece, Result, Stats
from mtplx.types import FinishReason, Options


class Draft(NamedTuple):
    """Guesses at a sequence's next tokens. There may be none, after steps were spent on them."""

    tokens: mx.array  # left on the device
    sources: tuple[str, ...]  # one for each token
    confidences: tuple[mx.array, ...] = ()  # of a head's guesses, the dropped ones included
    steps: int = 0  # of the head
    distributions: mx.array | None = None  # what the tokens were drawn from, if `probabilistic`


NO_DRAFT = Draft(mx.array([], mx.int32), ())
NO_CACHE = ModelCache([])
# Unfused attention stores a score for each row and position, so chunks shrink as a prompt grows.
MAX_SCORES = 2**24


class AcceptResult(NamedTuple):
    """What a round settled for one sequence."""

    tokens: list[int]  # the accepted drafts, then the target's own; none during prefill
    draft: Draft
    features: HiddenStates  # of every row in the pass, kept or not
    logprobs: tuple[Logprob, ...] = ()
    error: Exception | None = None  # ends this sequence and no other


class Sequence:
    def __init__(self, model: LoadedModel, prompt: list[int], options: Options, limit: int) -> None:
        """`limit` is the most tokens to generate."""
        self.options, self.tokens = options, list(prompt)
        self._started: float | None = None
        self.free_caches()
        speculation, tokenizer, size = options.speculation, model.tokenizer, model.vocabulary_size
        self.stats = Stats(
            backend=model.backend.name,
            depth=speculation.depth,
            prompt_tokens=len(prompt),
            ranks=model.ranks,
        )
        self.rules = (
            LogitsProcessor(options, prompt, tokenizer, size)
            if LogitsProcessor.apply_to(options)
            else None
        )
        self.draft_matcher = (
            Matcher(speculation.grammar, tokenizer, size) if speculation.grammar else None
        )
        self.thinking = thinking_after(prompt, tokenizer)
        self.result: Result | None = None
        self.error: Exception | None = None
        seed = options.sampling.seed
        self._seed = secrets.randbits(63) if seed is None else seed
        self._end = len(prompt) + limit
        self._end_tokens = frozenset() if options.ignore_eos else tokenizer.end_tokens
        self._detokenizer = Detokenizer(tokenizer.decode, prompt[-1:])
        self._stops = StopStrings(options.stop)
        self._text: list[str] = []
        self._logprobs: list[Logprob] = []

    def free_caches(self) -> None:
        """Let go of all that can be worked out again from the tokens."""
        self.decoding = False  # until a pass has produced a token
        self.cache = NO_CACHE
        self.cached = 0  # how many of `tokens` the cache holds
        self.drafting: dict[str, Any] = {}  # each drafter's own state
        self.caches = NO_CACHE  # the trunk's and the head's, for snapshots
        self.snapshot_positions: list[int] = []  # where prefill stops for a snapshot, in order

    def attach(self, cache: ModelCache) -> None:
        """Done on the engine's thread. The clock starts here, after any wait in a queue."""
        self._started = self._started or time.perf_counter()
        self.cache = cache

    @property
    def ended(self) -> bool:
        return bool(self.result or self.error)

    @property
    def pending(self) -> int:
        """Tokens that the target has not seen: one, once the prompt is in."""
        return len(self.tokens) - self.cached

    @property
    def room(self) -> int:
        """The most drafts that could still be emitted."""
        return self._end - len(self.tokens) - 1

    @property
    def draft_sampling(self) -> str:
        speculation = self.options.speculation
        fenced = 0 < speculation.greedy_fence < self.stats.prompt_tokens
        if not self.options.sampling.temperature or (speculation.sampling == "greedy" and fenced):
            return "coupled"  # which at temperature 0 is all three
        return speculation.sampling

    def next_feed(self, chunk: int) -> int:
        """How many prompt tokens the next pass takes."""
        chunk = min(chunk, MAX_SCORES // (self.cached + 1) + 1)
        ahead = (pause - self.cached for pause in self.snapshot_positions if pause > self.cached)
        return min(chunk, next(ahead, self.pending))

    def draw(self, ahead: int) -> SamplingParams:
        """How to sample the token `ahead` places after the next one."""
        sampling = self.options.sampling
        key = noise_key(self._seed, len(self.tokens) + ahead) if sampling.temperature else 0
        return SamplingParams(
            sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, key
        )

    def fresh_key(self, purpose: str, ahead: int) -> int:
        """Noise that no other draw shares, in this round or any other."""
        return noise_key(self.draw(0).key + int.from_bytes(purpose.encode()), ahead)

    def commit(self, verdict: AcceptResult) -> Piece:
        """Take a verdict's tokens, up to the one that ends the reply, and roll back the rest."""
        self.error = verdict.error
        start, texts, finish = len(self.tokens), [], None
        for token in verdict.tokens:
            texts.append(self._append(token))
            if finish := self._finish_reason():
                break
        emitted, drafted = len(texts), len(verdict.draft.sources)
        kept = len(verdict.features.hidden) - drafted + max(0, emitted - 1)
        if drafted:
            self.cache.commit(kept)
        self.cached += kept
        if not emitted:
            return Piece()
        self.decoding = True
        if finish and not self._stops.matched:
            texts[-1] += self._stops.add(self._detokenizer.flush()) + self._stops.flush()
        accepted = min(emitted, len(verdict.tokens) - 1)
        self._text += texts
        self._logprobs += verdict.logprobs[:emitted]
        self._count(emitted, verdict.draft, accepted)
        if finish:
            self._finish(finish)
        return Piece(
            text="".join(texts),
            tokens=tuple(self.tokens[start:]),
            drafted=accepted,
            drafted_length=sum(map(len, texts[:accepted])),
            logprobs=verdict.logprobs[:emitted],
            result=self.result,
        )

    def _append(self, token: int) -> str:
        self.tokens.append(token)
        if token in self._end_tokens:
            return ""
        # A stop string ends the answer, not the thinking before it.
        text = self._detokenizer.add(token)
        thinking, self.thinking = self.thinking.open, self.thinking.after(token)
        self.stats.reasoning_tokens += thinking
        if self.rules:
            self.rules.advance(token)
        return self._stops.flush() + text if thinking else self._stops.add(text)

    def _finish_reason(self) -> FinishReason | None:
        if self.tokens[-1] in self._end_tokens or self._stops.matched:
            return "stop"
        return "length" if len(self.tokens) == self._end else None

    def _count(self, emitted: int, draft: Draft, accepted: int) -> None:
        stats, elapsed = self.stats, time.perf_counter() - (self._started or 0)
        if stats.generated_tokens:
            stats.decode_tokens += emitted
            stats.decode_s = elapsed - stats.ttft_s
        else:
            stats.ttft_s = elapsed
        stats.generated_tokens += emitted
        stats.count_round(draft.sources, accepted)

    def _finish(self, reason: FinishReason) -> None:
        self.result = Result(
            text="".join(self._text),
            tokens=self.tokens[self.stats.prompt_tokens :],
            finish_reason=reason,
            stats=self.stats,
            stop_string=self._stops.matched,
            logprobs=self._logprobs,
        )
