"""The drafter protocol, which covers a drafter's whole life cycle for each sequence."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence as Items
from typing import Any, Generic, NamedTuple, TypeVar

import mlx.core as mx

from mtplx.engine.caching.prefix_cache import PrefixCache
from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.sequence import Sequence
from mtplx.kernels.device import Device
from mtplx.kernels.interface import Arrays, Run, Snapshot
from mtplx.models.loader import LoadedModel
from mtplx.models.target import HiddenRows

State = TypeVar("State")
Guess = tuple[list[int], list[float]]  # tokens, and the chance of each if those before it stand


class Draft(NamedTuple):
    """Guesses at a sequence's next tokens. There may be none, even after steps of the head."""

    tokens: mx.array  # on the device, and perhaps not evaluated yet
    sources: tuple[str, ...]  # the drafter of each token
    host_tokens: list[int] | None = None  # the same tokens, where the host knows them
    gain: float = 0.0  # the tokens that it is expected to net, if a lookup had a part in it
    confidences: tuple[mx.array, ...] = ()  # of a head's tokens, including those it dropped
    steps: int = 0  # of the head
    distributions: mx.array | None = None  # what the tokens were sampled from, if `probabilistic`
    # Where the host has read the head's confidences: the token of each, and the head's name.
    head_tokens: tuple[int, ...] = ()
    head_source: str = ""

    def read(self, device: Device) -> list[int]:
        """The tokens on the host, before the round's own wait. This may have to wait for them."""
        if self.host_tokens is not None:
            return self.host_tokens
        device.wait([self.tokens], brief=True)
        return device.read(self.tokens)

    def read_confidences(self, device: Device) -> list[float]:
        """The head's confidences on the host. The caller has waited for them already."""
        return read_parts(device, self.confidences)

    def followed_by(self, tokens: list[int], source: str) -> "Draft":
        sources = self.sources + (source,) * len(tokens)
        if self.host_tokens is None:
            added = mx.array(tokens, self.tokens.dtype)
            return self._replace(tokens=mx.concatenate([self.tokens, added]), sources=sources)
        joined = self.host_tokens + tokens
        return self._replace(tokens=mx.array(joined, mx.int32), sources=sources, host_tokens=joined)

    def replaced_by(self, tokens: list[int], source: str) -> "Draft":
        """These tokens in the place of a head's. Up to the first that differs they count as its."""
        is_same = [own == new for own, new in zip(self.head_tokens, tokens, strict=False)]
        kept = [*is_same, False].index(False)
        sources = (self.head_source,) * kept + (source,) * (len(tokens) - kept)
        return self._replace(tokens=mx.array(tokens, mx.int32), sources=sources, host_tokens=tokens)


NO_DRAFT = Draft(mx.array([], mx.int32), (), [])


def read_parts(device: Device, parts: Items[mx.array]) -> list[Any]:
    """Bring arrays that have been waited for to the host, as one list."""
    return [value for part in parts for value in device.read(part)]


class Drafter(ABC, Generic[State]):
    """One object serves all sequences, and keeps a `State` for each."""

    # Lookups draft first. A drafter that runs a model gets the sequences that they leave.
    runs_model = False
    has_cache = False  # whether it has a part in the prefix cache's snapshots
    hidden_layers: tuple[int, ...] | None = None  # what it reads of a pass; see `ForwardBatch`

    def __init__(self, source: str, model: LoadedModel) -> None:
        self.source, self.model = source, model
        self.states: dict[Sequence, State] = {}

    @abstractmethod
    def new_state(self, sequence: Sequence) -> State: ...

    def attach(self, sequence: Sequence) -> None:
        """Called before a sequence's prefill, and again after a preemption."""
        self.states[sequence] = self.new_state(sequence)

    @abstractmethod
    def propose(self, sequences: Items[Sequence], budgets: Items[DraftBudget]) -> list[Draft]:
        """A draft for each of these decoding sequences. Tokens may be left on the device."""

    def revise(self, sequence: Sequence, budget: DraftBudget, draft: Draft) -> Draft:
        """A chance to change the draft that was chosen, whoever made it."""
        return draft

    def commit(self, sequence: Sequence, hidden: HiddenRows | None) -> None:
        """Called after each round. `hidden` has the rows that the sequence kept."""

    def snapshot(self, sequence: Sequence, start: int) -> Snapshot:
        """For a drafter with a cache: copy it from position `start` to `sequence.num_computed`."""
        raise NotImplementedError

    def restore(self, sequence: Sequence, runs: Items[Run], state: Arrays) -> None:
        """For a drafter with a cache: fill it from snapshots, just after `attach`."""
        raise NotImplementedError

    def load_from(self, sequence: Sequence, prefix_cache: PrefixCache) -> None:
        """Take what is kept there apart from snapshots. It is called just after `attach`, unless
        the request has turned the prefix cache off."""

    def save_to(self, sequence: Sequence, prefix_cache: PrefixCache) -> None:
        """The reverse of `load_from`, just before `release`."""

    def release(self, sequence: Sequence) -> None:
        self.states.pop(sequence, None)


class LookupDrafter(Drafter[State]):
    """A drafter that runs no model. It guesses, and the budget says how much is verified."""

    def __init__(self, source: str, model: LoadedModel) -> None:
        super().__init__(source, model)
        self._guesses: dict[Sequence, Guess] = {}  # the latest, which may follow a head's draft

    @abstractmethod
    def guess(self, sequence: Sequence, state: State, max_tokens: int) -> Guess:
        """Tokens, and each one's chance of being accepted if those before it are. The sequence
        may have grown by any number of tokens since the last call."""

    def guess_after(
        self, sequence: Sequence, state: State, drafted: list[int], max_tokens: int
    ) -> Guess:
        """Like `guess`, for the sequence followed by a head's draft. By default, the rest of this
        round's guess if that starts with the draft."""
        count, (tokens, chances) = len(drafted), self._guesses[sequence]
        return (tokens[count:], chances[count:]) if tokens[:count] == drafted else ([], [])

    def propose(self, sequences: Items[Sequence], budgets: Items[DraftBudget]) -> list[Draft]:
        return [self._draft(*pair) for pair in zip(sequences, budgets, strict=True)]

    def _draft(self, sequence: Sequence, budget: DraftBudget) -> Draft:
        if self.skips_round(sequence, budget):
            self._guesses[sequence] = [], []
            return NO_DRAFT
        tokens, chances = self.guess(sequence, self.states[sequence], budget.lookup_depth)
        self._guesses[sequence] = tokens, chances
        confident = budget.above_threshold(chances[: budget.lookup_depth])
        count, gain = budget.copy_length(confident)
        if count < max(1, budget.n_min) or self.leaves_round_to_head(budget, confident, gain):
            return NO_DRAFT
        tokens = tokens[:count]
        return Draft(mx.array(tokens, mx.int32), (self.source,) * count, tokens, gain)

    def skips_round(self, sequence: Sequence, budget: DraftBudget) -> bool:
        """Whether to make no guess before the head drafts."""
        return not budget.lookup_depth

    def leaves_round_to_head(self, budget: DraftBudget, chances: Items[float], gain: float) -> bool:
        """Whether a guess with these chances, which would net `gain` tokens, is outdone by the
        head's draft with the rest of the guess after it."""
        if not budget.depth:
            return gain <= budget.head_gain
        head = budget.head_chances(budget.depth)
        rest_gain = budget.copy_length_after(head, _rest_of(chances, len(head)))[1]
        return gain <= budget.head_gain + rest_gain

    def continue_draft(self, sequence: Sequence, budget: DraftBudget, draft: Draft) -> Draft:
        """A head's draft, followed by as many of this drafter's tokens as are worth their rows."""
        count = len(draft.sources)
        room = budget.lookup_depth - count
        if draft.host_tokens is None:
            tokens, chances = self._guesses[sequence]
            tokens, rest = tokens[count:], _rest_of(budget.above_threshold(chances), count)
        else:
            state = self.states[sequence]
            tokens, chances = self.guess_after(sequence, state, draft.host_tokens, room)
            rest = budget.above_threshold(chances)
        confidences = draft.read_confidences(self.model.platform.device) if budget.estimator else ()
        head = budget.head_chances(count, confidences)
        length, gain = budget.copy_length_after(head, rest[:room])
        if not length or count + length < budget.n_min:
            return draft
        continued = draft.followed_by(tokens[:length], self.source)
        return continued._replace(gain=budget.gain_of(head) + gain)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._guesses.pop(sequence, None)


def _rest_of(chances: Items[float], count: int) -> Items[float]:
    """A guess's chances after `count` of its tokens, whose place a head's unread tokens take. The
    rest stands only if the guess was right about those too."""
    if len(chances) <= count:
        return []
    return [math.prod(chances[: count + 1]), *chances[count + 1 :]]
