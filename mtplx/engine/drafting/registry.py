"""The table of drafters, and the set of them that serves an engine's sequences."""

from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from dataclasses import replace
from typing import Any

from mtplx.engine.drafting.budget import DraftBudget
from mtplx.engine.drafting.drafter import NO_DRAFT, Draft, Drafter, LookupDrafter
from mtplx.engine.drafting.forced import ForcedSpanDrafter
from mtplx.engine.drafting.head import BlockDrafter, HeadDrafter
from mtplx.engine.drafting.ngram import NgramDrafter
from mtplx.engine.sequence import Sequence
from mtplx.models.heads.base import Head
from mtplx.models.loader import LoadedModel
from mtplx.types import DFLASH, DSPARK, FORCED, MTP, NGRAM, SIMPLE

DrafterFactory = Callable[[str, LoadedModel], Drafter[Any]]

# By the name that `--spec-type` takes. Of two lookups that promise the same, the earlier is used.
DRAFTERS: dict[str, DrafterFactory] = {
    MTP: HeadDrafter,
    SIMPLE: HeadDrafter,
    DFLASH: BlockDrafter,
    DSPARK: BlockDrafter,
    FORCED: ForcedSpanDrafter,
    NGRAM: NgramDrafter,
}


class DrafterSet:
    """Gives each sequence the drafters that its request names, and makes one draft a round."""

    def __init__(self, model: LoadedModel, factories: Mapping[str, DrafterFactory]) -> None:
        self._model, self._factories = model, factories
        self._drafters: dict[str, Drafter[Any]] = {}  # each is made when it is first asked for
        self._attached: dict[Sequence, list[Drafter[Any]]] = {}

    def use_head(self, head: Head) -> None:
        """Draft with another version of the model's head. No sequence may be attached."""
        assert not self._attached
        self._model = replace(self._model, head=head)
        self._drafters.pop(head.kind, None)

    def of(self, sequence: Sequence) -> list[Drafter[Any]]:
        return self._attached.get(sequence, [])

    def with_caches(self, sequence: Sequence) -> list[Drafter[Any]]:
        """The sequence's drafters that have a part in its snapshots. It need not be attached."""
        return [drafter for drafter in self._wanted_by(sequence) if drafter.has_cache]

    def _wanted_by(self, sequence: Sequence) -> list[Drafter[Any]]:
        sources = sequence.request.options.speculation.sources
        for source in sources:
            if source not in self._drafters:
                self._drafters[source] = self._factories[source](source, self._model)
        return [self._drafters[source] for source in self._factories if source in sources]

    def attach(self, sequence: Sequence) -> None:
        self._attached[sequence] = self._wanted_by(sequence)
        for drafter in self.of(sequence):
            drafter.attach(sequence)

    def release(self, sequence: Sequence) -> None:
        for drafter in self._attached.pop(sequence, []):
            drafter.release(sequence)

    def look_up(self, sequence: Sequence, budget: DraftBudget) -> Draft:
        """The most promising draft from the drafters that run no model."""
        best = NO_DRAFT
        for drafter in self.of(sequence):
            if not drafter.runs_model:
                (draft,) = drafter.propose([sequence], [budget])
                best = draft if draft.gain > best.gain else best
        return best

    def propose(self, budgets: Mapping[Sequence, DraftBudget]) -> dict[Sequence, Draft]:
        drafts = {sequence: self.look_up(sequence, budget) for sequence, budget in budgets.items()}
        for drafter in self._drafters.values():
            if drafter.runs_model:
                rest = [s for s in budgets if s in drafter.states and not drafts[s].sources]
                proposed = drafter.propose(rest, [budgets[s] for s in rest])
                drafts.update(zip(rest, proposed, strict=True))
        for sequence, budget in budgets.items():
            drafts[sequence] = self._continued(sequence, budget, drafts[sequence])
            for drafter in self.of(sequence):
                drafts[sequence] = drafter.revise(sequence, budget, drafts[sequence])
        return drafts

    def _continued(self, sequence: Sequence, budget: DraftBudget, draft: Draft) -> Draft:
        """A head's draft, followed by the lookup that promises the most after it."""
        has_room = len(draft.sources) < budget.lookup_depth
        # Rejection sampling needs a distribution for each draft token.
        if not (draft.steps and has_room) or draft.distributions is not None:
            return draft
        lookups = [each for each in self.of(sequence) if isinstance(each, LookupDrafter)]
        if not lookups:
            return draft
        # A GPU is not made to wait for this, but a grammar needs the tokens on the host anyway.
        device = self._model.platform.device
        if sequence.matcher or not device.is_asynchronous:
            draft = draft._replace(host_tokens=draft.read(device))
        continued = [lookup.continue_draft(sequence, budget, draft) for lookup in lookups]
        changed = [each for each in continued if each is not draft]
        return max(changed, key=lambda each: each.gain, default=draft)

    def hidden_layers(self, sequences: Items[Sequence]) -> tuple[int, ...] | None:
        """What these sequences' drafters read of a pass; see `ForwardBatch`."""
        wanted = [
            drafter.hidden_layers
            for sequence in sequences
            for drafter in self.of(sequence)
            if drafter.hidden_layers is not None
        ]
        return tuple(sorted(set().union(*wanted))) if wanted else None
