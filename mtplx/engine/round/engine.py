"""The round: plan, draft, verify in one pass of the target model, accept, commit.

Plain decoding is a round without drafts, and so is a chunk of prefill. `launch` builds a round and
hands it to the device. `finish` waits for it and commits the result.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import mlx.core as mx

from mtplx.engine.caching.prefix_cache import MIN_TOKENS, PrefixCache
from mtplx.engine.drafting.acceptance import RoundStats
from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.drafting.drafter import NO_DRAFT, Draft
from mtplx.engine.drafting.policy import DraftPolicy
from mtplx.engine.drafting.registry import DRAFTERS, DrafterFactory, DrafterSet
from mtplx.engine.idle_work import IdleWork
from mtplx.engine.output.processor import RoundTokens
from mtplx.engine.round.accept import AcceptResult, accept, sample
from mtplx.engine.round.batch import (
    InFlight,
    LaunchedSequence,
    SampledTokens,
    ScheduledBatch,
    StepOutput,
)
from mtplx.engine.round.image_encoder import ImageEncoder
from mtplx.engine.round.verify import TargetOutput, verify
from mtplx.engine.sequence import Sequence, SequenceStatus
from mtplx.kernels.interface import Snapshot
from mtplx.models.layers.model_cache import join_snapshots, split_snapshot
from mtplx.models.loader import LoadedModel
from mtplx.models.target import HiddenRows
from mtplx.types import MODEL_DRAFTERS, OptionError

log = logging.getLogger(__name__)

GRAMMAR_SHARE = 0.4  # of a round's time, for all its grammars together


class _Observation(NamedTuple):
    """The arguments of `DraftPolicy.observe`."""

    rounds: list[RoundStats]
    seconds: float | None
    context: int


class Engine:
    def __init__(
        self,
        model: LoadedModel,
        policy: DraftPolicy,
        prefix_cache: PrefixCache | None = None,
        *,
        drafters: Mapping[str, DrafterFactory] = DRAFTERS,
        hidden_layers: tuple[int, ...] | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`hidden_layers` asks for hidden states in every `StepOutput`, in place of those that the
        drafters read; see `ForwardBatch`."""
        self.model, self.policy, self.prefix_cache, self.clock = model, policy, prefix_cache, clock
        self.device, self.drafters = model.platform.device, DrafterSet(model, drafters)
        self.image_encoder = ImageEncoder(model)
        self.idle_work: IdleWork | None = None
        self._hidden_layers = hidden_layers
        self._last_finish = 0.0
        self.last_round_seconds = 0.0
        self._unobserved: _Observation | None = None
        self._next_plan: dict[Sequence, DraftBudget] = {}

    def launch(self, batch: ScheduledBatch, previous: InFlight | None = None) -> InFlight:
        """Build one round and hand it to the device.

        This waits only where the host needs a draft before the verify pass: for a confidence
        threshold or a grammar. `previous` is a round that is still in flight, if `can_run_ahead`
        allows that. Its sampled tokens are then this round's input, and never leave the device.
        """
        started = self.clock()
        sequences = [sequence for sequence, _ in batch]
        prompt_tokens = sum(count for sequence, count in batch if not sequence.is_decoding)
        has_decoding = any(sequence.is_decoding for sequence in sequences)
        unread = _sampled_tokens(previous) if previous else {}
        proposed = {} if previous else self.drafters.propose(self._plan(batch))
        drafts = [proposed.get(sequence, NO_DRAFT) for sequence in sequences]
        hidden_layers = self._hidden_layers
        if hidden_layers is None:
            hidden_layers = self.drafters.hidden_layers(sequences)
        outputs = verify(
            self.model.target, batch, drafts, hidden_layers, unread, self.image_encoder
        )
        launched = [
            self._sample(sequence, draft, output, unread.get(sequence))
            for sequence, draft, output in zip(sequences, drafts, outputs, strict=True)
        ]
        results = [array for each in launched for array in _results_of(each)]
        self.device.dispatch_early(results)
        # While the device works, the host learns from the last round and plans the next.
        if self.device.is_asynchronous:
            self._observe()
            self._next_plan = {} if prompt_tokens else self._new_plan(sequences)
        return InFlight(launched, results, prompt_tokens, has_decoding, started)

    def finish(self, in_flight: InFlight) -> list[StepOutput]:
        """Wait for a round, accept or reject its drafts, and commit its tokens.

        If this raises, nothing has been committed. After the wait, a fault is one sequence's own.
        """
        self.device.wait(in_flight.results)
        now = self.clock()
        self.last_round_seconds = now - max(in_flight.started, self._last_finish)
        self._last_finish = now
        # A round that ran ahead of a reply's last token has already been rolled back.
        live = [each for each in in_flight.sequences if not each.sequence.finish_reason]
        outputs = []
        for launched in live:
            try:
                outputs.append(self._commit(launched, now))
            except Exception as error:
                outputs.append(StepOutput.of_failure(launched.sequence, error))
        try:
            _pace_grammars([output.sequence for output in outputs], self.last_round_seconds)
            self._report_to_policy(in_flight, outputs)
            if self.idle_work:
                for output in outputs:
                    self.idle_work.record(output)
        except Exception:  # this costs some speed at most, and the tokens must still be reported
            log.exception("A round's timing and acceptance could not be recorded")
        return outputs

    def _report_to_policy(self, in_flight: InFlight, outputs: list[StepOutput]) -> None:
        """Report a round's time and acceptance to the draft policy."""
        sequences = [output.sequence for output in outputs]
        if not any(map(self.drafters.of, sequences)):
            return
        self._observe()
        self._unobserved = _Observation(
            [output.stats for output in outputs if output.added.tokens],
            None if in_flight.has_prefill else self.last_round_seconds,
            _mean_length(sequences),
        )
        if not self.device.is_asynchronous:
            self._observe()

    def can_run_ahead(self, in_flight: InFlight) -> bool:
        """Whether the next round can be launched before this one is read. That needs both to be
        plain decoding, with nothing that looks at this round's tokens on the host."""
        for sequence, _, draft, _, sampled in in_flight.sequences:
            budget, processor = self._next_plan.get(sequence), sequence.logits_processor
            if budget is None or budget.depth or draft.sources:
                return False
            if not isinstance(sampled, SampledTokens) or (processor and processor.may_mask(1)):
                return False
            # A lookup lacks the token that is in flight, so it finds a repeat one token late.
            if budget.lookup_depth and self.drafters.look_up(sequence, budget).sources:
                return False
        return True

    def _plan(self, batch: ScheduledBatch) -> dict[Sequence, DraftBudget]:
        decoding = [sequence for sequence, _ in batch if sequence.is_decoding]
        plan, self._next_plan = self._next_plan, {}
        if len(batch) > len(decoding) or list(plan) != decoding:
            prefill_rows = sum(num_tokens for _, num_tokens in batch) - len(decoding)
            plan = self._new_plan(decoding, prefill_rows)
        return {
            sequence: budget.at_most(_max_drafts(sequence)) for sequence, budget in plan.items()
        }

    def _new_plan(
        self, decoding: list[Sequence], prefill_rows: int = 0
    ) -> dict[Sequence, DraftBudget]:
        requests = [sequence.request.options.speculation for sequence in decoding]
        budgets = self.policy.plan(requests, _mean_length(decoding), prefill_rows)
        return dict(zip(decoding, budgets, strict=True))

    def _observe(self) -> None:
        observation, self._unobserved = self._unobserved, None
        if observation:
            self.policy.observe(*observation)

    def _sample(
        self, sequence: Sequence, draft: Draft, output: TargetOutput, unread: mx.array | None
    ) -> LaunchedSequence:
        sampled: SampledTokens | OptionError | None = None
        if output.logits is not None:
            try:
                sampled = sample(self.model.platform, sequence, draft, output.logits, unread)
            except OptionError as error:  # a grammar has outgrown llguidance's limits
                sampled = error
        return LaunchedSequence(sequence, output.rows, draft, output.hidden, sampled)

    def _commit(self, launched: LaunchedSequence, now: float) -> StepOutput:
        sequence, rows, draft, hidden, sampled = launched
        if isinstance(sampled, OptionError):
            raise sampled
        result = accept(self.device, sampled, draft) if sampled else AcceptResult([])
        computed_before = sequence.num_computed
        tokens = sequence.commit(rows, len(draft.sources), result.tokens)
        if hidden:
            whole, start, _ = hidden
            hidden = HiddenRows(whole, start, start + sequence.num_computed - computed_before)
        for drafter in self.drafters.of(sequence):
            drafter.commit(sequence, hidden)
        accepted = max(0, len(result.tokens) - 1)
        added = RoundTokens(
            tokens, draft.sources, accepted, result.logprobs, sequence.finish_reason, now
        )
        return StepOutput(sequence, added, self._round_stats(draft, accepted), hidden)

    def _round_stats(self, draft: Draft, accepted: int) -> RoundStats:
        confidences = draft.read_confidences(self.device)
        from_head = [source for source in draft.sources if source in MODEL_DRAFTERS]
        return RoundStats(len(draft.sources), accepted, draft.steps, confidences, len(from_head))

    def attach(self, sequence: Sequence) -> None:
        """Give a waiting sequence its caches, filled from the prefix cache as far as possible."""
        cache, drafters = self.model.target.new_cache(), self.drafters.with_caches(sequence)
        if not (self.prefix_cache and sequence.request.options.cache_prompt):
            sequence.attach(cache, 0, [])
            self.drafters.attach(sequence)
            return
        is_new = len(sequence.tokens) == len(sequence.request.prompt)
        keys = sequence.request.images.cache_keys(sequence.tokens)
        hit = self.prefix_cache.match(keys, 1 + len(drafters), log_miss=is_new)
        positions, last = hit.snapshot_positions, len(sequence.tokens) - 1
        if sequence.request.options.shares_prompt and last > hit.length and last >= MIN_TOKENS:
            positions = sorted({*positions, last})
        sequence.attach(cache, hit.length, positions)
        self.drafters.attach(sequence)
        for drafter in self.drafters.of(sequence):
            drafter.load_from(sequence, self.prefix_cache)
        if hit.length:
            own, *others = split_snapshot(hit.runs, hit.state, 1 + len(drafters))
            cache.restore(*own)
            self.device.wait(cache.arrays())
            for drafter, part in zip(drafters, others, strict=True):
                drafter.restore(sequence, *part)

    def cache_prefix(self, sequence: Sequence) -> None:
        """Offer the prefix cache what a sequence has computed. None of its rounds is in flight."""
        if not (self.prefix_cache and sequence.request.options.cache_prompt):
            return
        drafters = self.drafters.with_caches(sequence)

        def snapshot(start: int) -> Snapshot:
            parts = [drafter.snapshot(sequence, start) for drafter in drafters]
            return join_snapshots([sequence.cache.snapshot(start), *parts])

        try:
            tokens = sequence.tokens[: sequence.num_computed + 1]
            keys = sequence.request.images.cache_keys(tokens)
            self.prefix_cache.store(keys, 1 + len(drafters), snapshot)
            if sequence.status is not SequenceStatus.PREFILL:  # it is about to be released
                for drafter in self.drafters.of(sequence):
                    drafter.save_to(sequence, self.prefix_cache)
        except Exception:
            log.exception("A prompt could not be cached")

    @property
    def cached_bytes(self) -> int:
        """The memory that it holds only to save time later."""
        used = self.image_encoder.used
        if self.prefix_cache:
            used += self.prefix_cache.used + self.prefix_cache.ngrams.used
        if self.idle_work:
            used += self.idle_work.used
        return used

    def fit_in(self, free_bytes: int, running: Iterable[Sequence] = ()) -> None:
        """Keep `cached_bytes` within the memory that the running sequences leave."""
        needs_tower = any(sequence.needs_tower for sequence in running)
        free_bytes = self.image_encoder.fit_in(free_bytes, needs_tower)
        if self.idle_work:
            free_bytes = self.idle_work.fit_in(free_bytes)
        if self.prefix_cache:
            self.prefix_cache.fit_in(free_bytes)

    def release(self, sequence: Sequence) -> None:
        """Free a sequence's caches. Unless it has finished, it can be attached again."""
        self._next_plan = {}
        sequence.free_caches()
        self.drafters.release(sequence)


def _pace_grammars(sequences: list[Sequence], round_seconds: float) -> None:
    """Give each grammar its share of a round's time, to spend on masks."""
    matchers = [s.matcher for s in sequences if s.matcher and s.is_decoding]
    share = GRAMMAR_SHARE if len(sequences) > 1 else 1.0  # alone, it holds nobody up
    for matcher in matchers:
        matcher.pace(share * round_seconds / len(matchers))


def _max_drafts(sequence: Sequence) -> int:
    if sequence.background_mask:  # each draft token would need another slow mask
        return 0
    return sequence.remaining_tokens - 1  # the target adds a token of its own after the draft


def _sampled_tokens(in_flight: InFlight) -> dict[Sequence, mx.array]:
    return {
        each.sequence: each.sampled.tokens
        for each in in_flight.sequences
        if isinstance(each.sampled, SampledTokens)
    }


def _results_of(launched: LaunchedSequence) -> list[mx.array]:
    """What the host will read of a sequence's round, and in prefill its cache."""
    sequence, _, draft, _, sampled = launched
    results = [*draft.confidences]
    if draft.host_tokens is None:
        results.append(draft.tokens)
    if isinstance(sampled, SampledTokens):
        results += sampled.arrays()
    if not sequence.is_decoding:
        results += sequence.cache.arrays()
    return results


def _mean_length(sequences: list[Sequence]) -> int:
    return sum(len(sequence.tokens) for sequence in sequences) // max(1, len(sequences))
