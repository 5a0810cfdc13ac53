"""A model's answers with its states at every position, kept on disk and read as needed."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mtplx.files import replacing, write_atomically


class Example(NamedTuple):
    tokens: Any  # [length]
    states: Any  # [length - 1, 1 + taps, width] in float16: the final hidden state, then the taps
    prompt_length: int
    held_out: bool = False


class Stored(NamedTuple):
    """An example whose states are still on disk."""

    tokens: Any
    prompt_length: int
    held_out: bool
    file: Path
    start: int

    @property
    def rows(self) -> int:
        """How many drafts it teaches."""
        return len(self.tokens) - self.prompt_length - 1

    def read(self) -> Example:
        states = np.load(self.file, mmap_mode="r")[self.start : self.start + len(self.tokens) - 1]
        return Example(self.tokens, np.array(states), self.prompt_length, self.held_out)


def add_shard(folder: Path, examples: list[Example]) -> None:
    """A shard appears whole or not at all."""
    partial = folder / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    with replacing(partial / "states.npy") as fresh:
        np.save(fresh, np.concatenate([e.states for e in examples]))
    index = [[e.tokens.tolist(), e.prompt_length, e.held_out] for e in examples]
    write_atomically(partial / "examples.json", json.dumps(index))
    partial.replace(folder / f"shard-{len(list(folder.glob('shard-*'))):05}")


def stored_in(folder: Path) -> Iterator[Stored]:
    for shard in sorted(folder.glob("shard-*")):
        start = 0
        for tokens, prompt_length, held_out in json.loads((shard / "examples.json").read_text()):
            yield Stored(np.array(tokens), prompt_length, held_out, shard / "states.npy", start)
            start += len(tokens) - 1


def tokens_by_frequency(examples: list[Stored], vocabulary: int) -> Any:
    """Token ids, the most used first. Low ids get a start, since BPE merges common text first."""
    used = np.concatenate([np.unique(e.tokens[e.prompt_length :]) for e in examples])
    prior = 10_000 / (np.arange(vocabulary) + 1000)
    return np.argsort(-(np.bincount(used, minlength=vocabulary) + prior), kind="stable")
