"""The drafter protocol, which covers a drafter's whole life cycle for each sequence."""

from abc import ABC, abstractmethod
from collections.abc import Sequence as Items
from typing import Generic, NamedTuple, TypeVar

import mlx.core as mx

from mtplx.engine.caching.prefix_cache import PrefixCache
from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.sequence import Sequence
from mtplx.kernels.device import Device
from mtplx.kernels.interface import Arrays, Run, Snapshot
from mtplx.models.loader import LoadedModel
from mtplx.models.target import HiddenStates

State = TypeVar("State")


class Draft(NamedTuple):
    """Guesses at a sequence's next tokens. There may be none, even after steps of the head."""

    tokens: mx.array  # on the device, and perhaps not evaluated yet
    sources: tuple[str, ...]  # the drafter of each token
    host_tokens: list[int] | None = None  # the same tokens, where the host knows them
    gain: float = 0.0  # the tokens that a lookup's draft is expected to net
    confidences: tuple[mx.array, ...] = ()  # of a head's tokens, including those it dropped
    steps: int = 0  # of the head
    distributions: mx.array | None = None  # what the tokens were sampled from, if `probabilistic`

    def read(self, device: Device) -> list[int]:
        """The tokens on the host, before the round's own wait. This may have to wait for them."""
        if self.host_tokens is not None:
            return self.host_tokens
        device.wait([self.tokens], brief=True)
        return device.read(self.tokens)

    def read_confidences(self, device: Device) -> list[float]:
        """The head's confidences on the host. The caller has waited for them already."""
        return [confidence for part in self.confidences for confidence in device.read(part)]

    def followed_by(self, tokens: list[int], source: str) -> "Draft":
        sources = self.sources + (source,) * len(tokens)
        if self.host_tokens is None:
            added = mx.array(tokens, self.tokens.dtype)
            return self._replace(tokens=mx.concatenate([self.tokens, added]), sources=sources)
        joined = self.host_tokens + tokens
        return self._replace(tokens=mx.array(joined, mx.int32), sources=sources, host_tokens=joined)


NO_DRAFT = Draft(mx.array([], mx.int32), (), [])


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

    def commit(self, sequence: Sequence, hidden: HiddenStates | None) -> None:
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

    @abstractmethod
    def guess(
        self, sequence: Sequence, state: State, max_tokens: int
    ) -> tuple[list[int], list[float]]:
        """Tokens, and each one's chance of being accepted if those before it are. The sequence
        may have grown by any number of tokens since the last call."""

    def guess_after(
        self, sequence: Sequence, state: State, drafted: list[int], max_tokens: int
    ) -> tuple[list[int], list[float]]:
        """Like `guess`, for the sequence followed by a head's draft. By default, the rest of
        `guess` if that starts with the draft."""
        count = len(drafted)
        tokens, chances = self.guess(sequence, state, count + max_tokens)
        return (tokens[count:], chances[count:]) if tokens[:count] == drafted else ([], [])

    def propose(self, sequences: Items[Sequence], budgets: Items[DraftBudget]) -> list[Draft]:
        return [self._draft(*pair) for pair in zip(sequences, budgets, strict=True)]

    def _draft(self, sequence: Sequence, budget: DraftBudget) -> Draft:
        if not budget.lookup_depth:
            return NO_DRAFT
        tokens, chances = self._confident_guess(sequence, budget)
        count, gain = budget.best_length(chances)
        # The head could take the first tokens, and leave the rest of this guess to follow them.
        rest_gain = budget.best_length_after_head(chances, budget.depth)[1] if budget.depth else 0
        if count < budget.n_min or gain <= budget.head_gain + rest_gain:
            return NO_DRAFT
        tokens = tokens[:count]
        return Draft(mx.array(tokens, mx.int32), (self.source,) * count, tokens, gain)

    def _confident_guess(
        self, sequence: Sequence, budget: DraftBudget
    ) -> tuple[list[int], Items[float]]:
        tokens, chances = self.guess(sequence, self.states[sequence], budget.lookup_depth)
        return tokens, budget.above_threshold(chances[: budget.lookup_depth])

    def continue_draft(self, sequence: Sequence, budget: DraftBudget, draft: Draft) -> Draft:
        """A head's draft, followed by as many of this drafter's tokens as are worth their rows."""
        count = len(draft.sources)
        if draft.host_tokens is None:
            tokens, chances = self._confident_guess(sequence, budget)
            length, gain = budget.best_length_after_head(chances, count)
            added = tokens[count : count + length]
        else:
            room, state = budget.lookup_depth - count, self.states[sequence]
            tokens, chances = self.guess_after(sequence, state, draft.host_tokens, room)
            device = self.model.platform.device
            confidences = draft.read_confidences(device) if budget.estimator else []
            survival = budget.head_survival(count, confidences)
            length, gain = budget.best_continuation(
                budget.above_threshold(chances[:room]), count, survival
            )
            added = tokens[:length]
        if not added or count + length < budget.n_min:
            return draft
        return draft.followed_by(added, self.source)._replace(gain=gain)
