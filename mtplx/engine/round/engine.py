"""The round. Plain decoding is a round with no drafts, and so is a chunk of prompt."""

import time
from collections.abc import Iterator

from mtplx.engine.caching.prefix_cache import PrefixCache
from mtplx.engine.drafting.drafter import Combined, Drafter
from mtplx.engine.drafting.head import HeadDrafter
from mtplx.engine.drafting.policy import DraftBudget, DraftPolicy, RoundStats
from mtplx.engine.round.accept import accept
from mtplx.engine.round.verify import verify
from mtplx.engine.sequence import NO_CACHE, AcceptResult, Sequence
from mtplx.kernels.interface import release_thread, to_list
from mtplx.models.layers.caches import ModelCache
from mtplx.models.loader import LoadedModel
from mtplx.stats import Piece, Result
from mtplx.types import ContextError, OptionError, Options

GPU_CHUNK, CPU_CHUNK = 1024, 240  # prompt tokens a pass
SHARED_CHUNK_DIVISOR = 4  # smaller chunks while other replies are flowing


class Engine:
    def __init__(
        self,
        model: LoadedModel,
        context_window: int,
        policy: DraftPolicy | None = None,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.context_window, self.prefixes = context_window, prefixes
        self.policy = policy or DraftPolicy()
        self.chunk = GPU_CHUNK if model.backend.on_gpu else CPU_CHUNK
        self.use(model)

    def use(self, model: LoadedModel) -> None:
        self.model, self.taps = model, model.head.taps if model.head else ()
        self._head = HeadDrafter(model) if model.head else None
        self.drafter: Drafter = Combined(self._head)

    def reply_limit(self, prompt: list[int], options: Options) -> int:
        """The most tokens that the reply may have, or the reason that there can be none."""
        if not prompt:
            raise OptionError("The prompt is empty.")
        if not 0 <= min(prompt) <= max(prompt) < self.model.vocabulary_size:
            raise OptionError(f"Token ids run from 0 to {self.model.vocabulary_size - 1}.")
        room = self.context_window - len(prompt)
        if room < 1:
            raise ContextError(len(prompt), self.context_window)
        return min(room, options.max_tokens or room)

    def start(self, prompt: list[int], options: Options) -> Sequence:
        return Sequence(self.model, prompt, options, self.reply_limit(prompt, options))

    def step(self, sequences: list[Sequence]) -> list[Piece]:
        """Advance every sequence by a chunk of its prompt, or by at least one token."""
        return self.round(sequences)[0]

    def round(self, sequences: list[Sequence]) -> tuple[list[Piece], list[AcceptResult]]:
        prefilling = [sequence for sequence in sequences if not sequence.decoding]
        for sequence in prefilling:
            self._before_prefill(sequence)
        started = time.perf_counter()
        limits = self._plan(sequences)
        drafts = self.drafter.propose(sequences, limits)
        verified = verify(self.model.target, sequences, limits, drafts, self.taps)
        verdicts = accept(self.model.backend, sequences, drafts, verified)
        pieces = list(map(Sequence.commit, sequences, verdicts))
        self.drafter.commit(sequences, verdicts)
        if any(sequence.options.speculation.sources for sequence in sequences):
            seconds = None if prefilling else time.perf_counter() - started
            self.policy.observe([outcome(v) for v in verdicts if v.tokens], seconds)
        return pieces, verdicts

    def _before_prefill(self, sequence: Sequence) -> None:
        if sequence.cache is NO_CACHE:
            sequence.attach(self.model.target.new_cache())
            own = self._head.follow(sequence) if self._head else None
            sequence.caches = ModelCache([sequence.cache, own] if own else [sequence.cache])
            if self.prefixes and sequence.options.cache_prompt:
                self.prefixes.resume(sequence)
                if self._head:
                    self._head.resume(sequence)
        elif sequence.cached in sequence.snapshot_positions:
            self.cache_prefix(sequence)

    def cache_prefix(self, sequence: Sequence) -> None:
        """Offer the prefix cache a sequence that has ended, or that has paused in its prompt."""
        if (
            self.prefixes
            and sequence.options.cache_prompt
            and sequence.cached
            and not sequence.error
        ):
            if self._head:
                self._head.catch_up(sequence)
            self.prefixes.store(sequence)

    def _plan(self, sequences: list[Sequence]) -> list[DraftBudget]:
        decoding = [sequence for sequence in sequences if sequence.decoding]
        chunk = max(1, self.chunk // SHARED_CHUNK_DIVISOR) if decoding else self.chunk
        feeds = {s: s.next_feed(chunk) for s in sequences if not s.decoding}
        wishes = [(sequence.options.speculation, sequence.room) for sequence in decoding]
        planned = iter(self.policy.plan(wishes, sum(feeds.values())))
        return [DraftBudget(feed=feeds[s]) if s in feeds else next(planned) for s in sequences]

    def stream(self, sequence: Sequence) -> Iterator[Piece]:
        """Run one sequence alone."""
        while not sequence.result:
            (piece,) = self.step([sequence])
            if sequence.error:
                raise sequence.error
            if piece.tokens:
                yield piece
        self.cache_prefix(sequence)

    def leave_thread(self) -> None:
        """The last call on a thread that has driven the engine."""
        if self.prefixes and self.prefixes.disk:
            self.prefixes.disk.close()
        release_thread()

    def generate(self, prompt: list[int], options: Options) -> Result:
        *_, last = self.stream(self.start(prompt, options))
        assert last.result
        return last.result


def outcome(verdict: AcceptResult) -> RoundStats:
    draft = verdict.draft
    confidences = [value for part in draft.confidences for value in to_list(part)]
    from_head = sum(source.startswith("draft-") for source in draft.sources)
    return RoundStats(
        len(draft.sources), len(verdict.tokens) - 1, draft.steps, confidences, from_head
    )
