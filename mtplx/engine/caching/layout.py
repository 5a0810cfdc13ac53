"""The names, types and shapes that a model's snapshots have, for checking those read from disk."""

from collections.abc import Sequence

import mlx.core as mx

from mtplx.kernels.interface import Arrays, Cache, Snapshot, Span
from mtplx.models.layers.model_cache import ModelCache, join_snapshots
from mtplx.models.loader import LoadedModel
from mtplx.models.target import ForwardBatch


def caches_after_one_token(model: LoadedModel) -> list[Cache]:
    """The target model's cache, and then the head's if there is one. Neither is evaluated."""
    head, token, cache = model.head, mx.array([0]), model.target.new_cache()
    hidden_layers = head.hidden_layers if head else None
    _, hidden = model.target.forward(ForwardBatch(token, [Span(cache, 1, 0)], (), hidden_layers))
    if head is None:
        return [cache]
    own = head.new_cache(cache)
    head.fill(token, head.read(hidden) if hidden else token, [Span(own, 1, 0)])
    return [cache, own]


def can_take_snapshots(model: LoadedModel) -> bool:
    """Whether the caches of the target model, and of a draft model if any, can be stored."""
    cache = model.target.new_cache()
    own = model.head.new_cache(cache) if model.head else None
    return all(each.resumable for each in (cache, own) if isinstance(each, ModelCache))


def sample_snapshots(model: LoadedModel) -> dict[int, Snapshot]:
    """Snapshots of one token, by their number of parts: without the head's cache, and with it."""
    parts = [cache.snapshot(0) for cache in caches_after_one_token(model)]
    return {count: join_snapshots(parts[:count]) for count in range(1, len(parts) + 1)}


def has_layout_of(arrays: Arrays, sample: Arrays) -> bool:
    """Whether `arrays` differ from those of a sample snapshot only in their number of positions."""
    return arrays.keys() == sample.keys() and all(
        array.dtype == sample[name].dtype and _shape_fits(array.shape, sample[name].shape)
        for name, array in arrays.items()
    )


def _shape_fits(shape: Sequence[int], sample: Sequence[int]) -> bool:
    """One axis may differ: that of the positions, which has size 1 in the sample."""
    if len(shape) != len(sample):
        return False
    differing = [expected for size, expected in zip(shape, sample, strict=True) if size != expected]
    return differing in ([], [1])
