"""The caches of all layers for one sequence."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import mlx.core as mx

from mtplx.kernels.interface import Arrays, Cache, Footprint, Run, Snapshot


class ModelCache:
    resumable = True  # whether snapshots can be taken

    def __init__(self, layers: Sequence[Cache]) -> None:
        self.layers = layers

    def begin(self) -> None:
        for layer in self.layers:
            layer.begin()

    def commit(self, kept: int) -> None:
        for layer in self.layers:
            layer.commit(kept)

    def arrays(self) -> list[mx.array]:
        return [array for layer in self.layers for array in layer.arrays()]

    def footprint(self) -> Footprint:
        parts = [layer.footprint() for layer in self.layers]
        return Footprint(sum(part.per_token for part in parts), sum(part.fixed for part in parts))

    def snapshot(self, start: int) -> Snapshot:
        return join_snapshots(layer.snapshot(start) for layer in self.layers)

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        parts = split_snapshot(runs, state, len(self.layers))
        for layer, (own_runs, own_state) in zip(self.layers, parts, strict=True):
            layer.restore(own_runs, own_state)


def join_snapshots(parts: Iterable[Snapshot]) -> Snapshot:
    """One snapshot, in which each array's name begins with the index of its part."""
    entries: Arrays = {}
    state: Arrays = {}
    for index, part in enumerate(parts):
        entries |= {f"{index}.{name}": array for name, array in part.entries.items()}
        state |= {f"{index}.{name}": array for name, array in part.state.items()}
    return Snapshot(entries, state)


def split_snapshot(
    runs: Sequence[Run], state: Arrays, parts: int
) -> list[tuple[list[Run], Arrays]]:
    """Undo `join_snapshots`: each part's runs and state."""
    states = _by_part(state)
    entries = [(run, _by_part(run.entries)) for run in runs]
    return [
        ([Run(run.start, run.stop, own[index]) for run, own in entries], states[index])
        for index in range(parts)
    ]


def _by_part(arrays: Arrays) -> dict[int, Arrays]:
    parts: dict[int, Arrays] = defaultdict(dict)
    for name, array in arrays.items():
        index, _, inner = name.partition(".")
        parts[int(index)][inner] = array
    return parts
