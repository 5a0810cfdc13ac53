"""Drafts from a head, chained on the device, or from a model that stands in for one."""

import functools
from dataclasses import dataclass, field

import mlx.core as mx

from mtplx.engine.drafting.policy import DraftBudget
from mtplx.engine.drafting.vocabulary import DraftVocabulary
from mtplx.engine.sequence import NO_DRAFT, AcceptResult, Draft, Sequence
from mtplx.kernels.copies import WINDOW
from mtplx.kernels.interface import Cache, Span, to_list
from mtplx.kernels.sampling import SamplingParams
from mtplx.models.loader import LoadedModel

BACKLOG = 48  # rows that may wait for the head's next draft before they are cached on their own
FOLDED_ROWS = 4  # more than these are cheaper to cache apart, as keys and values alone
GPU_BURST = 4  # steps between looks at the gate, since each look stalls the device


@dataclass
class HeadState:
    """The cache holds only entries made from the trunk's true states."""

    cache: Cache
    seen: int  # the next token to read
    settled: int  # the trunk's rows that have been heard of
    backlog: list[mx.array] = field(default_factory=list)  # their states, where not yet read


@dataclass
class Chain:
    """One sequence's drafts, as they are made."""

    sequence: Sequence
    limit: DraftBudget
    tokens: list[mx.array] = field(default_factory=list)  # each [1], or one [block]
    confidences: list[mx.array] = field(default_factory=list)
    distributions: list[mx.array] = field(default_factory=list)
    state: mx.array = field(init=False)
    length: int = 0

    def draw(self, ahead: int) -> SamplingParams:
        draw, sampling = self.sequence.draw(ahead), self.sequence.draft_sampling
        # A weak head does better to heed the noise less than the target does.
        share = 0 if sampling == "greedy" else self.sequence.options.speculation.draft_temperature
        key = self.sequence.fresh_key("draft", ahead) if sampling == "probabilistic" else draw.key
        return draw._replace(temperature=draw.temperature * share, key=key)

    @functools.cached_property
    def context(self) -> mx.array:
        return mx.array(self.sequence.tokens[-WINDOW:], mx.int32)

    def heard(self) -> list[float]:
        return [value for part in self.confidences for value in to_list(part)]


class HeadDrafter:
    def __init__(self, model: LoadedModel) -> None:
        assert model.head
        self._head, self._backend = model.head, model.backend
        self._vocabulary_size = model.vocabulary_size
        self._trimmed = functools.lru_cache(maxsize=2)(functools.partial(DraftVocabulary, model))
        self._burst = GPU_BURST if model.backend.on_gpu else 1

    def propose(self, sequences: list[Sequence], limits: list[DraftBudget]) -> list[Draft]:
        chains = list(map(Chain, sequences, limits))
        active = started = [chain for chain in chains if chain.limit.depth]
        if not started:
            return [NO_DRAFT] * len(chains)
        kind = self._head.kind
        for sequence in (chain.sequence for chain in started):
            if sequence.cached - sequence.drafting[kind].seen > FOLDED_ROWS:
                self._fill(sequence, sequence.cached, dispatch=False)
        # The first step also catches up on what the trunk has settled since the last draft.
        self._step(active, [self._take(c.sequence, len(c.sequence.tokens)) for c in active])
        caches = [chain.sequence.drafting[kind].cache for chain in started]
        for cache in caches:
            cache.begin()
        while active := self._continuing(active):
            spans = [Span(chain.sequence.drafting[kind].cache, 1) for chain in active]
            self._step(
                active, [(c.tokens[-1], c.state, s) for c, s in zip(active, spans, strict=True)]
            )
        for cache in caches:
            cache.commit(0)
        drafts = [self._finish(chain) if chain.length else NO_DRAFT for chain in chains]
        if self._backend.on_gpu:  # on a CPU it would only take a core from Python
            mx.async_eval([draft.tokens for draft in drafts])
        return drafts

    def commit(self, sequences: list[Sequence], verdicts: list[AcceptResult]) -> None:
        for sequence, verdict in zip(sequences, verdicts, strict=True):
            if state := sequence.drafting.get(self._head.kind):
                kept = verdict.features.rows(0, sequence.cached - state.settled)
                state.backlog.append(self._head.read(kept))
                state.settled = sequence.cached
                if not sequence.decoding:
                    self.catch_up(sequence)
                elif sequence.cached - state.seen > BACKLOG:
                    self._fill(sequence, sequence.cached)  # a draft starts from the last row

    def follow(self, sequence: Sequence) -> Cache | None:
        """Give a sequence a cache of the head's, if it uses the head."""
        if self._head.kind not in sequence.options.speculation.sources:
            return None
        state = HeadState(self._head.new_cache(sequence.cache), self._head.first_token, 0)
        sequence.drafting[self._head.kind] = state
        return state.cache

    def resume(self, sequence: Sequence) -> None:
        """Both caches have been restored."""
        if state := sequence.drafting.get(self._head.kind):
            state.seen, state.settled = sequence.cached + self._head.first_token, sequence.cached

    def catch_up(self, sequence: Sequence) -> None:
        """Leave the head's cache as long as the trunk's. That takes only keys and values."""
        if self._head.kind in sequence.drafting:
            self._fill(sequence, sequence.cached + self._head.first_token)

    def _fill(self, sequence: Sequence, end: int, dispatch: bool = True) -> None:
        state = sequence.drafting[self._head.kind]
        if end > state.seen:
            tokens, states, span = self._take(sequence, end)
            self._head.fill(tokens, states, [span])
            if dispatch:  # or a graph that nothing needs yet would hold on to the trunk's states
                mx.async_eval(state.cache.arrays(), state.backlog)

    def _take(self, sequence: Sequence, end: int) -> tuple[mx.array, mx.array, Span]:
        """The head's unread tokens before `end`, with the states before them."""
        state: HeadState = sequence.drafting[self._head.kind]
        tokens, states = sequence.tokens[state.seen : end], mx.concatenate(state.backlog)
        state.seen, state.backlog = end, []
        if end == sequence.cached:
            states, state.backlog = states[:-1], [mx.contiguous(states[-1:])]
        return mx.array(tokens, mx.int32), states, Span(state.cache, len(tokens))

    def _step(self, chains: list[Chain], inputs: list[tuple[mx.array, mx.array, Span]]) -> None:
        head, backend = self._head, self._backend
        tokens, states, spans = zip(*inputs, strict=True)
        step = head.step(mx.concatenate(list(tokens)), mx.concatenate(list(states)), spans)
        for index, chain in enumerate(chains):
            own, ids = slice(index, index + 1), None
            size = chain.sequence.options.speculation.draft_vocab
            if head.block:
                logits = step.logits[index, : chain.limit.depth]
            elif (size or head.vocabulary is not None) and step.output_input is not None:
                hidden = step.output_input if len(chains) == 1 else step.output_input[own]
                logits, ids = self._trimmed(size).logits(chain.sequence, hidden)
                if (bonuses := head.copy_bonuses) is not None:
                    context = mx.concatenate([chain.context, *chain.tokens])
                    logits = backend.favour_copies(
                        logits, ids, context, bonuses, self._vocabulary_size
                    )
            else:
                logits = step.logits if len(chains) == 1 else step.logits[own]
            chain.state = step.state if len(chains) == 1 else step.state[own]
            params = [chain.draw(chain.length + row) for row in range(len(logits))]
            guesses, confidences = backend.sample(logits, params, ids)
            chain.tokens.append(guesses)
            chain.confidences.append(confidences)
            chain.length += len(logits)
            if chain.sequence.draft_sampling == "probabilistic":
                chain.distributions.append(self._spread(backend.distribution(logits, params), ids))

    def _spread(self, probabilities: mx.array, ids: mx.array | None) -> mx.array:
        """Over the whole vocabulary."""
        if ids is None:
            return probabilities
        whole = mx.zeros((len(probabilities), self._vocabulary_size))
        whole[:, ids] = probabilities
        return whole

    def _continuing(self, chains: list[Chain]) -> list[Chain]:
        chains = [c for c in chains if c.length < c.limit.depth and not self._head.block]
        gated = [chain for chain in chains if chain.limit.gated]
        if not gated or gated[0].length % self._burst:
            return chains
        self._backend.evaluate([part for chain in gated for part in chain.confidences], brief=True)
        return [c for c in chains if not c.limit.gated or c.limit.wants_more(c.heard())]

    def _finish(self, chain: Chain) -> Draft:
        count, distributions = chain.length, None
        if chain.limit.gated:
            self._backend.evaluate(chain.confidences, brief=True)
            count = chain.limit.keep(chain.heard())
        # Under rejection sampling, whether a draft is verified must not depend on later ones.
        if count < chain.limit.n_min and not chain.distributions:
            count = 0
        if chain.distributions and count:
            distributions = mx.concatenate(chain.distributions)[:count]
        tokens = mx.concatenate(chain.tokens)[:count] if count else NO_DRAFT.tokens
        sources, steps = (self._head.kind,) * count, len(chain.tokens)
        return Draft(tokens, sources, tuple(chain.confidences), steps, distributions)
