"""Training examples: the model's answers with their hidden states, stored on disk in shards."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from mtplx.files import replacing, write_atomically
from mtplx.models.target import HiddenStates


class Example(NamedTuple):
    tokens: Any  # [length]
    # At each position, the final hidden state and then the auxiliary ones, in float16.
    states: Any  # [length - 1, 1 + aux layers, width]
    prompt_length: int
    held_out: bool = False
    history: Any = ()  # earlier tokens of the context, whose states are not at hand

    @property
    def known_tokens(self) -> Any:
        return np.concatenate([np.asarray(self.history, self.tokens.dtype), self.tokens])

    def read(self) -> "Example":
        return self


class ExampleSource(Protocol):
    """An example whose states may have to be fetched."""

    @property
    def tokens(self) -> Any: ...

    def read(self) -> Example: ...


def stack_states(hidden: HiddenStates) -> mx.array:
    """The final and auxiliary hidden states as [rows, 1 + aux layers, width], in float16.

    The auxiliary states could overflow float16, so they are normalised first, as the head does when
    it reads them.
    """
    aux = [mx.fast.rms_norm(state, None, 1e-6) for _, state in sorted(hidden.aux.items())]
    return mx.stack([hidden.final, *aux], axis=1).astype(mx.float16)


class StoredExample(NamedTuple):
    """An example whose states are still on disk."""

    tokens: Any
    prompt_length: int
    held_out: bool
    file: Path
    start: int  # its first row in that file

    @property
    def rows(self) -> int:
        """The number of positions at which the head is trained to draft."""
        return len(self.tokens) - self.prompt_length - 1

    def read(self) -> Example:
        states = np.load(self.file, mmap_mode="r")[self.start : self.start + len(self.tokens) - 1]
        return Example(self.tokens, np.array(states), self.prompt_length, self.held_out)


def add_shard(folder: Path, examples: list[Example]) -> None:
    """Write `examples` as a new shard, atomically."""
    partial = folder / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    with replacing(partial / "states.npy") as fresh:
        np.save(fresh, np.concatenate([e.states for e in examples]))
    index = [[e.tokens.tolist(), e.prompt_length, e.held_out] for e in examples]
    write_atomically(partial / "examples.json", json.dumps(index))
    partial.replace(folder / f"shard-{len(list(folder.glob('shard-*'))):05}")


def stored_in(folder: Path) -> Iterator[StoredExample]:
    for shard in sorted(folder.glob("shard-*")):
        start = 0
        for tokens, prompt_length, held_out in json.loads((shard / "examples.json").read_text()):
            yield StoredExample(
                np.array(tokens), prompt_length, held_out, shard / "states.npy", start
            )
            start += len(tokens) - 1


def tokens_by_frequency(examples: list[StoredExample], vocabulary: int) -> Any:
    """All token ids, sorted by the number of answers that use them, highest first."""
    used = np.concatenate([np.unique(e.tokens[e.prompt_length :]) for e in examples])
    return tokens_by_count(np.bincount(used, minlength=vocabulary), prior_weight=10_000)


def tokens_by_count(counts: Any, prior_weight: float) -> Any:
    """All token ids, highest count first. A prior favours low ids, which BPE gives common text."""
    prior = prior_weight / (np.arange(len(counts)) + 1000)
    return np.argsort(-(counts + prior), kind="stable")
