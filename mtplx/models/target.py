"""The target model's contract: a `ForwardBatch` in, logits and hidden states out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from mtplx.kernels.interface import Span
from mtplx.models.layers.model_cache import ModelCache


class ImageEmbeddings(NamedTuple):
    """What some rows of a pass take in place of their tokens' embeddings."""

    rows: Sequence[int]
    values: mx.array  # [len(rows), width]

    def put_into(self, x: mx.array) -> mx.array:
        """A copy of x [rows, width] with these in it."""
        indexes = mx.array(list(self.rows))[:, None]
        return mx.put_along_axis(x, indexes, self.values.astype(x.dtype), axis=0)


class ForwardBatch(NamedTuple):
    """One pass over several sequences, whose rows follow one another."""

    tokens: mx.array  # [rows]
    spans: Sequence[Span]  # for each sequence: its `ModelCache`, its rows and their first position
    logit_rows: Sequence[int] = ()  # the rows that need logits, in ascending order
    # The layers whose outputs are wanted besides the final hidden states. None wants no states.
    hidden_layers: tuple[int, ...] | None = None
    embeddings: ImageEmbeddings | None = None


class HiddenStates(NamedTuple):
    """What a drafter may read of a pass. Each array is [rows, width]."""

    final: mx.array  # after the final norm
    aux: Mapping[int, mx.array]  # auxiliary hidden states: the outputs of earlier layers

    def rows(self, start: int, stop: int) -> "HiddenStates":
        if (start, stop) == (0, len(self.final)):
            return self
        return HiddenStates(self.final[start:stop], {i: x[start:stop] for i, x in self.aux.items()})


class HiddenRows(NamedTuple):
    """One sequence's rows of a pass. They are cut out only when something reads them."""

    whole: HiddenStates
    start: int
    stop: int

    def states(self) -> HiddenStates:
        return self.whole.rows(self.start, self.stop)


class ForwardOutput(NamedTuple):
    """Each is None unless the batch asked for it."""

    logits: mx.array | None  # [len(logit_rows), vocabulary]
    hidden: HiddenStates | None


class Target(ABC):
    """The model whose text we keep."""

    shares_passes = True  # or else each sequence of a batch gets a pass of its own
    # Set if the tokens that a rejection keeps are run again. Up to this many join the next pass
    # that has drafts, and more get a pass of their own.
    max_folded_rows: int | None = None

    @abstractmethod
    def new_cache(self) -> ModelCache: ...

    @abstractmethod
    def forward(self, batch: ForwardBatch) -> ForwardOutput:
        """Build one pass, which extends each span's cache. The result need not be evaluated yet.
        A target that cannot do what the batch asks raises a ModelError."""


def select_rows(x: mx.array, rows: Sequence[int]) -> mx.array:
    """Ascending rows of `x`. Where they are neighbours, that launches nothing."""
    if len(rows) == len(x):
        return x
    if rows[-1] - rows[0] + 1 == len(rows):
        return x[rows[0] : rows[-1] + 1]
    return x[mx.array(list(rows))]
