"""What a family settles at load. As it stands, it runs any mlx-lm model through its own call."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.utils import _get_classes

from mtplx.kernels import Backend
from mtplx.kernels.interface import Arrays, Footprint, Run, Snapshot, copy_of
from mtplx.models.files.checkpoint import Checkpoint, Config, HeadSource
from mtplx.models.heads.mtp import Head
from mtplx.models.layers.caches import ModelCache
from mtplx.models.target import HiddenStates, Segment, Target
from mtplx.models.weights import Weights
from mtplx.types import ModelError


class Family:
    model_types: tuple[str, ...] = ()
    converts_heads = False  # whether a head given apart is converted once and kept

    @classmethod
    def covers(cls, config: Config) -> bool:
        return config.get("model_type") in cls.model_types

    def classes(self, config: Config) -> tuple[Any, Any]:
        """The model's class and its arguments' class, as mlx-lm's loader takes them."""
        classes: tuple[Any, Any] = _get_classes(config)
        return classes

    def target(self, model: Any, backend: Backend, kv_bits: int | None) -> Target:
        if kv_bits:
            raise ModelError("--kv-bits works only with the families that docs/models.md lists.")
        return GenericTarget(model, [])

    def find_head(self, checkpoint: Checkpoint) -> HeadSource | None:
        return checkpoint.find_head() if self.model_types else None

    def head_weights(self, source: HeadSource, config: Config) -> Weights:
        """A head's tensors as its modules take them."""
        return source.load()

    def head(self, source: HeadSource, target: Target, backend: Backend, bits: int | None) -> Head:
        raise ModelError(
            f"mtplx has no MTP head for this architecture, so it cannot use {source.name}."
        )

    def why_no_head(self, checkpoint: Checkpoint) -> str:
        return f"mtplx runs the {checkpoint.model_type} architecture without an MTP head."


class GenericCache(ModelCache):
    """mlx-lm's own caches. Unless all can be trimmed, a rejection restores a copy and replays."""

    def __init__(self, model: Any) -> None:
        super().__init__([])
        self._model, self._caches = model, make_prompt_cache(model)
        self._trims = all(type(cache) is KVCache for cache in self._caches)
        self.resumable = self._trims
        self._saved: Any = None
        self._fed: list[mx.array] | None = None

    def feed(self, tokens: mx.array) -> mx.array:
        if self._fed is not None:
            self._fed.append(tokens)
        logits: mx.array = self._model(tokens[None], cache=self._caches).squeeze(0)
        return logits

    def begin(self) -> None:
        self._fed = []
        self._saved = None if self._trims else copy.deepcopy(self._caches)

    def commit(self, kept: int) -> None:
        assert self._fed is not None
        fed, saved, self._fed, self._saved = self._fed, self._saved, None, None
        rejected = sum(map(len, fed)) - kept
        if rejected and self._trims:
            for cache in self._caches:
                cache.trim(rejected)
        elif rejected:
            self._caches = saved
            if kept:
                self.feed(mx.concatenate(fed)[:kept])

    def arrays(self) -> list[mx.array]:
        states = tree_flatten([cache.state for cache in self._caches])
        return [value for _, value in states if isinstance(value, mx.array)]

    def footprint(self) -> Footprint:
        growing = [cache for cache in self._caches if type(cache) is KVCache]
        row = sum(cache.nbytes // cache.keys.shape[2] for cache in growing)
        return Footprint(row, sum(a.nbytes for a in self.arrays()) - sum(c.nbytes for c in growing))

    def snapshot(self, start: int) -> Snapshot:
        entries = {
            f"{index}.{name}": copy_of(getattr(cache, name)[:, :, start : cache.offset])
            for index, cache in enumerate(self._caches)
            for name in ("keys", "values")
        }
        return Snapshot(entries, {})

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        def joined(name: str) -> mx.array:
            return mx.concatenate([r.entries[name][:, :, : r.stop - r.start] for r in runs], axis=2)

        for index, cache in enumerate(self._caches):
            cache.update_and_fetch(joined(f"{index}.keys"), joined(f"{index}.values"))


class GenericTarget(Target):
    """Sees no hidden states, so it passes logits along in their place."""

    def new_cache(self) -> ModelCache:
        return GenericCache(self.model)

    def forward(
        self, tokens: mx.array, segments: Sequence[Segment], taps: Sequence[int] = ()
    ) -> HiddenStates:
        logits, start = [], 0
        for cache, rows in segments:
            assert isinstance(cache, GenericCache)
            logits.append(cache.feed(tokens[start : start + rows]))
            start += rows
        return HiddenStates(mx.concatenate(logits), {})

    def logits(self, hidden: mx.array) -> mx.array:
        return hidden
