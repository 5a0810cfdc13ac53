"""DFlash drafters: a few Qwen3 layers that fill in a whole block of masked tokens in one step.

Every layer attends to keys and values made from the same mix of the trunk's tapped layers, and to
the block itself in both directions.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3

from mtplx.kernels import Backend
from mtplx.kernels.interface import Span
from mtplx.models.files.checkpoint import Config, HeadSource
from mtplx.models.heads.mtp import Head, Step, last_rows
from mtplx.models.layers.attention import AttentionLayer, by_sequence, heads_first
from mtplx.models.layers.caches import KeyValueCache, ModelCache
from mtplx.models.target import Target
from mtplx.models.weights import load_strictly
from mtplx.types import DFLASH, ModelError


def block_size(config: Config) -> int:
    return int(config["dflash_config"].get("block_size") or config.get("block_size", 16))


class DFlashModule(nn.Module):
    def __init__(self, config: Config, taps: int) -> None:
        super().__init__()
        rope = config.get("rope_parameters") or {}
        defaults = {"rope_theta": rope.get("rope_theta"), "rope_scaling": rope or None}
        args = qwen3.ModelArgs.from_dict({"tie_word_embeddings": True, **defaults, **config})
        self.fc = nn.Linear(taps * args.hidden_size, args.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.layers = [qwen3.TransformerBlock(args) for _ in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        for block in self.layers:
            block.self_attn.head_dim = args.head_dim


class DFlash(Head):
    kind = DFLASH

    def __init__(
        self, source: HeadSource, target: Target, backend: Backend, bits: int | None
    ) -> None:
        config, own = source.config, source.config["dflash_config"]
        self.taps, self.block = tuple(own.get("target_layer_ids", ())), block_size(config) - 1
        self._check_fit(source, target)
        self._target, self._masks = target, mx.array([own["mask_token_id"]] * self.block)
        self.module = DFlashModule(config, len(self.taps))
        weights = {name.removeprefix("model."): w for name, w in source.load().items()}
        load_strictly(self.module, weights, target.dtype, f"The drafter in {source.name}")
        backend.prepare(self.module, bits)
        causal = bool(own.get("causal", config.get("is_causal", False)))
        self._layers = [AttentionLayer(block, causal=causal) for block in self.module.layers]
        kinds = config.get("layer_types") or ["full_attention"] * len(self._layers)
        self._windows = [config["sliding_window"] if "sliding" in kind else None for kind in kinds]

    def _check_fit(self, source: HeadSource, target: Target) -> None:
        config, depth = source.config, len(target.layers)
        if not self.taps or "mask_token_id" not in config["dflash_config"]:
            raise ModelError(
                f"{source.name} lacks target_layer_ids or mask_token_id in its config."
            )
        if max(self.taps) >= depth or config.get("num_target_layers", depth) != depth:
            raise ModelError(f"{source.name} was made for a model with other layers than this one.")
        for key in ("hidden_size", "vocab_size"):
            if config[key] != getattr(target.model.args, key):
                raise ModelError(
                    f"{source.name} was made for a model whose {key} is {config[key]}."
                )

    def new_cache(self, trunk: ModelCache) -> ModelCache:
        return ModelCache([KeyValueCache(window=window) for window in self._windows])

    def fill(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> None:
        context = self.module.hidden_norm(self.module.fc(states))
        for index, block in enumerate(self.module.layers):
            attention: Any = block.self_attn
            keys, values = (
                mx.unflatten(attention[name](context), -1, (-1, attention.head_dim))
                for name in ("k_proj", "v_proj")
            )
            for caches, k, v in by_sequence(spans, attention.k_norm(keys), values):
                cache = caches.layers[index]
                cache.append(attention.rope(heads_first(k), offset=cache.offset), heads_first(v))

    def step(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> Step:
        self.fill(tokens, states, spans)
        masks = mx.broadcast_to(self._masks, (len(spans), self.block))
        blocks = mx.concatenate([last_rows(tokens, spans)[:, None], masks], axis=1)
        x = self._target.embed(blocks.flatten())
        for index, layer in enumerate(self._layers):
            caches = ModelCache([span.cache.layers[index] for span in spans])
            caches.begin()
            x = layer(x, [Span(cache, self.block + 1) for cache in caches.layers])
            caches.commit(0)
        drafted = self.module.norm(x).reshape(*blocks.shape, -1)[:, 1:]
        return Step(self._target.logits(drafted), states)
