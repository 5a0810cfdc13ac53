"""Drafts from a head or a draft model, chained on the device.

The head's KV cache keeps only entries that were made from the target model's hidden states. It
drops every drafted entry. Accepted tokens are added again in the first step of the next draft.
"""

import functools
from collections.abc import Sequence as Items
from dataclasses import dataclass, field

import mlx.core as mx

from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.drafting.drafter import NO_DRAFT, Draft, Drafter, read_parts
from mtplx.engine.drafting.vocabulary import ContextTokens, DraftVocabulary
from mtplx.engine.sequence import Sequence
from mtplx.kernels.copies import WINDOW
from mtplx.kernels.interface import Arrays, Cache, Run, Snapshot, Span, concatenate
from mtplx.kernels.sampling import SamplingParams
from mtplx.models.heads.dflash import DFlash
from mtplx.models.loader import LoadedModel
from mtplx.models.target import HiddenRows, HiddenStates
from mtplx.models.vision.prompt import NO_IMAGES, PromptImages
from mtplx.types import MTP

MAX_BACKLOG = 48  # hidden states that may wait for the head's next draft before they are cached
MAX_CATCH_UP_ROWS = 4  # more than these are cheaper to cache apart, as keys and values alone
GPU_STEPS_PER_WAIT = 4  # between reads of the confidences, since each read stalls a GPU
MAX_SHORTLIST_CHAINS = 2  # each reads the shortlist, so more are better off sharing the whole layer

Inputs = tuple[mx.array, mx.array, Span]  # tokens, the hidden states before them, and their span


@dataclass
class HeadState:
    cache: Cache
    images: PromptImages  # those that move the head's positions
    num_entries: int = 0  # in the cache
    # The hidden states that it has not read: those of whole passes, and its own rows of each.
    backlog: list[tuple[mx.array, slice]] = field(default_factory=list)
    context_tokens: ContextTokens = field(default_factory=ContextTokens)


@dataclass
class Chain:
    """One sequence's draft, while it is being made."""

    sequence: Sequence
    budget: DraftBudget
    state: HeadState
    length: int = 0
    tokens: list[mx.array] = field(default_factory=list)  # in the parts that they were sampled in
    confidences: list[mx.array] = field(default_factory=list)
    known_confidences: list[float] = field(default_factory=list)  # those that the host has read
    known_tokens: list[int] = field(default_factory=list)  # it reads them in the same wait
    distributions: list[mx.array] = field(default_factory=list)
    hidden: mx.array = field(init=False)  # from the last step

    def sampling_params(self, row: int) -> SamplingParams:
        request, start = self.sequence.request, len(self.sequence.tokens)
        params, how = request.sampling_params(start + row), request.draft_sampling
        if how == "greedy":
            return params._replace(temperature=0.0)
        key = request.independent_key("draft", start, row) if how == "probabilistic" else params.key
        # A weak head agrees more often when it samples at a lower temperature than the target.
        share = request.options.speculation.draft_temperature
        return SamplingParams(params.temperature * share, *params[1:4], key)

    @functools.cached_property
    def recent_tokens(self) -> mx.array:
        return mx.array(self.sequence.tokens[-WINDOW:], mx.int32)

    def num_to_verify(self) -> int:
        budget, confidences = self.budget, self.known_confidences
        if not self.distributions:
            count = budget.num_to_verify(confidences) if budget.reads_confidences else self.length
            return count if count >= budget.n_min else 0
        # Under rejection sampling, whether a token is verified must not depend on the token, and
        # so not on the confidences after it.
        for count in range(self.length if budget.reads_confidences else 0):
            if budget.num_to_verify(confidences[: count + 1]) <= count:
                return count
        return self.length

    def next_inputs(self) -> Inputs:
        state = self.state
        span = state.images.head_span(state.cache, state.num_entries + self.length - 1, 1)
        return self.tokens[-1], self.hidden, span


class HeadDrafter(Drafter[HeadState]):
    runs_model = True
    has_cache = True

    def __init__(self, source: str, model: LoadedModel) -> None:
        super().__init__(source, model)
        assert model.head and model.head.kind == source
        self._head, self.hidden_layers = model.head, model.head.hidden_layers
        self._device, self._sampler = model.platform.device, model.platform.sampler
        self._vocabulary = functools.lru_cache(maxsize=2)(functools.partial(DraftVocabulary, model))
        self._steps_per_wait = GPU_STEPS_PER_WAIT if self._device.is_asynchronous else 1
        self._last_pass: tuple[HiddenStates, mx.array] | None = None  # and the head's form of it

    def new_state(self, sequence: Sequence) -> HeadState:
        # An MTP head has its target's RoPE. Other heads were trained to count tokens.
        images = sequence.request.images if self.source == MTP else NO_IMAGES
        # Built now, or its time would mislead the cost model about the first round.
        self._vocabulary_of(sequence)
        return HeadState(self._head.new_cache(sequence.cache), images)

    def propose(self, sequences: Items[Sequence], budgets: Items[DraftBudget]) -> list[Draft]:
        if not any(budget.depth for budget in budgets):
            return [NO_DRAFT] * len(budgets)
        chains = [Chain(s, b, self.states[s]) for s, b in zip(sequences, budgets, strict=True)]
        drafting = [chain for chain in chains if chain.budget.depth]
        self._step(drafting, [self._first_inputs(chain.sequence) for chain in drafting])
        for chain in drafting:
            chain.state.cache.begin()
        active = drafting
        while active := self._continuing(active):
            self._step(active, [chain.next_inputs() for chain in active])
        for chain in drafting:
            chain.state.cache.commit(0)
        self._read_confidences([chain for chain in drafting if chain.budget.reads_confidences])
        return [self._draft_of(chain) if chain.length else NO_DRAFT for chain in chains]

    def commit(self, sequence: Sequence, hidden: HiddenRows | None) -> None:
        state = self.states[sequence]
        if self.hidden_layers is not None:
            assert hidden
            if not (self._last_pass and self._last_pass[0] is hidden.whole):
                self._last_pass = hidden.whole, self._head.read(hidden.whole)
            state.backlog.append((self._last_pass[1], slice(hidden.start, hidden.stop)))
        if sequence.finish_reason:
            return
        if not sequence.is_decoding:
            self._catch_up(sequence)
        elif sequence.num_computed - self._next_token(state) > MAX_BACKLOG:
            self._fill(sequence, sequence.num_computed)  # a draft starts from the last state
        else:
            return
        # Left unevaluated, these would keep the target's hidden states in memory.
        self._device.dispatch([*state.cache.arrays(), *(part for part, _ in state.backlog)])

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._last_pass = None

    def snapshot(self, sequence: Sequence, start: int) -> Snapshot:
        self._catch_up(sequence)
        return self.states[sequence].cache.snapshot(start)

    def restore(self, sequence: Sequence, runs: Items[Run], state: Arrays) -> None:
        self.states[sequence].cache.restore(runs, state)
        self.states[sequence].num_entries = runs[-1].stop
        self._device.wait(self.states[sequence].cache.arrays())

    def _next_token(self, state: HeadState) -> int:
        """The index of the first token that the head has not read."""
        return self._head.first_token + state.num_entries

    def _catch_up(self, sequence: Sequence) -> None:
        """Make the head's cache as long as the target's."""
        self._fill(sequence, sequence.num_computed + self._head.first_token)

    def _fill(self, sequence: Sequence, stop: int) -> None:
        if stop > self._next_token(self.states[sequence]):
            tokens, hidden, span = self._take_unread(sequence, stop)
            self._head.fill(tokens, hidden, [span])

    def _first_inputs(self, sequence: Sequence) -> Inputs:
        """A draft's first step also reads the tokens that were confirmed since the last draft."""
        if sequence.num_computed - self._next_token(self.states[sequence]) > MAX_CATCH_UP_ROWS:
            self._fill(sequence, sequence.num_computed)
        return self._take_unread(sequence, len(sequence.tokens))

    def _take_unread(self, sequence: Sequence, stop: int) -> Inputs:
        state = self.states[sequence]
        tokens = sequence.tokens[self._next_token(state) : stop]
        span = state.images.head_span(state.cache, state.num_entries, len(tokens))
        state.num_entries += len(tokens)
        if self.hidden_layers is None:
            return mx.array(tokens, mx.int32), mx.zeros((len(tokens), 1)), span
        hidden, state.backlog = concatenate([whole[rows] for whole, rows in state.backlog]), []
        if len(hidden) > len(tokens):
            hidden, rest = hidden[: len(tokens)], mx.contiguous(hidden[len(tokens) :])
            state.backlog = [(rest, slice(None))]
        return mx.array(tokens, mx.int32), hidden, span

    def _step(self, chains: list[Chain], inputs: list[Inputs]) -> None:
        tokens, hidden, spans = zip(*inputs, strict=True)
        features, states = self._head.step(concatenate(tokens), concatenate(hidden), spans)
        if len(chains) == 1:
            self._sample(chains[0], *self._logits(chains[0], features))
            chains[0].hidden = states
        else:
            # Scoring the shared tokens for all chains at once reads their output layer once.
            shared_logits = functools.cache(functools.partial(self._shared_logits, features))
            for index, chain in enumerate(chains):
                row = slice(index, index + 1)
                shared = shared_logits(self._vocabulary_of(chain.sequence))[row]
                self._sample(chain, *self._logits(chain, features[row], shared, len(chains)))
                chain.hidden = states[row]
        self._device.dispatch_early([chain.tokens[-1] for chain in chains])

    def _vocabulary_of(self, sequence: Sequence) -> DraftVocabulary | None:
        """None if the sequence drafts from the whole vocabulary."""
        head, size = self._head, sequence.request.options.speculation.draft_vocab
        is_trimmed = head.output is not None and (size or head.vocabulary is not None)
        return self._vocabulary(size) if is_trimmed else None

    def _shared_logits(self, features: mx.array, vocabulary: DraftVocabulary | None) -> mx.array:
        return vocabulary.common_logits(features) if vocabulary else self._head.logits(features)

    def _logits(
        self, chain: Chain, features: mx.array, shared: mx.array | None = None, num_chains: int = 1
    ) -> tuple[mx.array, mx.array | None]:
        """One chain's logits, and the token of each column if they are not the whole vocabulary's.
        `shared` is its row of `_shared_logits`, if that has been built already."""
        head, vocabulary = self._head, self._vocabulary_of(chain.sequence)
        if not vocabulary and head.shortlist and self._wants_shortlist(chain, num_chains):
            logits, ids = head.shortlist.for_shapes(())(features)
            return logits, ids
        if shared is None:
            shared = self._shared_logits(features, vocabulary)
        if not vocabulary:
            return shared, None
        tokens, context = chain.sequence.tokens, chain.state.context_tokens
        logits, ids = vocabulary.logits(features, shared, tokens, context)
        return self._with_copy_bonus(chain, logits, ids), ids

    def _wants_shortlist(self, chain: Chain, num_chains: int) -> bool:
        speculation = chain.sequence.request.options.speculation
        return speculation.uses_shortlist and num_chains <= MAX_SHORTLIST_CHAINS

    def _with_copy_bonus(self, chain: Chain, logits: mx.array, ids: mx.array) -> mx.array:
        bonuses = self._head.copy_bonuses
        if bonuses is None:
            return logits
        context = concatenate([chain.recent_tokens, *chain.tokens])
        return self._sampler.favour_copies(
            logits, ids, context, bonuses, self.model.vocabulary_size
        )

    def _sample(self, chain: Chain, logits: mx.array, ids: mx.array | None) -> mx.array:
        """Add a token to the chain for each row of `logits`, and return those tokens."""
        params = [chain.sampling_params(chain.length + row) for row in range(len(logits))]
        tokens, confidences = self._sampler.sample(logits, params, ids)
        chain.tokens.append(tokens)
        chain.confidences.append(confidences)
        chain.length += len(logits)
        if chain.sequence.request.draft_sampling == "probabilistic":
            distribution = self._sampler.distribution(logits, params)
            if ids is not None:
                whole = mx.zeros((len(logits), self.model.vocabulary_size))
                whole[:, ids] = distribution
                distribution = whole
            chain.distributions.append(distribution)
        return tokens

    def _continuing(self, chains: list[Chain]) -> list[Chain]:
        """The chains that take another step."""
        chains = [chain for chain in chains if chain.length < chain.budget.depth]
        reading = [chain for chain in chains if chain.budget.reads_confidences]
        if not reading or reading[0].length % self._steps_per_wait:
            return chains
        self._read_confidences(reading)
        return [
            chain
            for chain in chains
            if not chain.budget.reads_confidences
            or chain.budget.wants_another_step(chain.known_confidences)
        ]

    def _read_confidences(self, chains: list[Chain]) -> None:
        behind = [chain for chain in chains if len(chain.known_confidences) < chain.length]
        if behind:
            arrays = [part for chain in behind for part in chain.confidences + chain.tokens]
            self._device.wait(arrays, brief=True)
        for chain in behind:
            chain.known_confidences = read_parts(self._device, chain.confidences)
            chain.known_tokens = read_parts(self._device, chain.tokens)

    def _draft_of(self, chain: Chain) -> Draft:
        empty = NO_DRAFT._replace(
            confidences=tuple(chain.confidences),
            steps=1 if self._head.block_size else chain.length,
            head_tokens=tuple(chain.known_tokens),
            head_source=self.source,
        )
        count = chain.num_to_verify()
        if not count:
            return empty
        tokens = concatenate(chain.tokens)
        return empty._replace(
            tokens=tokens if count == chain.length else tokens[:count],
            sources=(self.source,) * count,
            host_tokens=chain.known_tokens[:count] or None,
            distributions=concatenate(chain.distributions)[:count] if chain.distributions else None,
        )


class BlockDrafter(HeadDrafter):
    """For a head that gives all of a draft's rows in one step."""

    _head: DFlash

    def _first_inputs(self, sequence: Sequence) -> Inputs:
        """Reading the context only ever makes keys and values, so all of it is read at once."""
        return self._take_unread(sequence, len(sequence.tokens))

    def _step(self, chains: list[Chain], inputs: list[Inputs]) -> None:
        tokens, hidden, spans = zip(*inputs, strict=True)
        blocks = self._head.step(concatenate(tokens), concatenate(hidden), spans).features
        self._device.dispatch_early([blocks])
        features = [blocks[index, : chain.budget.depth] for index, chain in enumerate(chains)]
        # Scoring the whole vocabulary for all chains at once reads the output layer once.
        whole, start = self._head.logits(concatenate(features)), 0
        for chain, rows, unread in zip(chains, features, tokens, strict=True):
            is_shortlisted = self._head.shortlist and self._wants_shortlist(chain, len(chains))
            logits = None if is_shortlisted else whole[start : start + len(rows)]
            start += len(rows)
            sample = functools.partial(self._sample, chain)
            predicted = self._head.draft(rows, logits, unread[-1:], sample)
            if predicted is not None:
                chain.confidences = [predicted]
        self._device.dispatch_early([chain.tokens[-1] for chain in chains])

    def _continuing(self, chains: list[Chain]) -> list[Chain]:
        return []
