"""DFlash drafters: a few Qwen3 layers that fill in a whole block of masked tokens in one step.

Every layer attends to keys and values made from the target's auxiliary hidden states, and to the
block itself in both directions.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3

from mtplx.kernels.interface import Span
from mtplx.kernels.platform import Platform
from mtplx.kernels.quantization import Quantization
from mtplx.models.decoder import DecoderTarget
from mtplx.models.files.checkpoint import Config, HeadSource
from mtplx.models.heads.base import Head, HeadOutput, last_rows
from mtplx.models.layers.attention import AttentionLayer, by_sequence
from mtplx.models.layers.kv_cache import KVCache
from mtplx.models.layers.model_cache import ModelCache
from mtplx.models.layers.qkv import heads_first
from mtplx.models.weights import load_strictly
from mtplx.types import DFLASH, ModelError


def block_size(config: Config) -> int:
    return int(config["dflash_config"].get("block_size") or config.get("block_size", 16))


class DFlashModule(nn.Module):
    def __init__(self, config: Config, aux_count: int) -> None:
        super().__init__()
        rope = config.get("rope_parameters") or {}
        defaults = {"rope_theta": rope.get("rope_theta"), "rope_scaling": rope or None}
        args = qwen3.ModelArgs.from_dict({"tie_word_embeddings": True, **defaults, **config})
        self.fc = nn.Linear(aux_count * args.hidden_size, args.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.layers = [qwen3.TransformerBlock(args) for _ in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        for block in self.layers:
            block.self_attn.head_dim = args.head_dim


class DFlash(Head):
    kind = DFLASH

    def __init__(
        self,
        source: HeadSource,
        target: DecoderTarget,
        platform: Platform,
        quantization: Quantization | None,
    ) -> None:
        config, own = source.config, source.config["dflash_config"]
        self.hidden_layers: tuple[int, ...] = tuple(own.get("target_layer_ids", ()))
        self.block_size = block_size(config) - 1
        self._check_fit(source, target)
        self._target, self._masks = target, mx.array([own["mask_token_id"]] * self.block_size)
        self.module = DFlashModule(config, len(self.hidden_layers))
        weights = {name.removeprefix("model."): w for name, w in source.load().items()}
        load_strictly(self.module, weights, target.dtype, f"The drafter in {source.name}")
        platform.kernels.prepare(self.module, quantization)
        causal = bool(own.get("causal", config.get("is_causal", False)))
        self._layers = [AttentionLayer(block, causal=causal) for block in self.module.layers]
        kinds = config.get("layer_types") or ["full_attention"] * len(self._layers)
        self._windows = [config["sliding_window"] if "sliding" in kind else None for kind in kinds]

    def _check_fit(self, source: HeadSource, target: DecoderTarget) -> None:
        config, depth = source.config, len(target.layers)
        if not self.hidden_layers or "mask_token_id" not in config["dflash_config"]:
            raise ModelError(
                f"{source.name} lacks target_layer_ids or mask_token_id in its config."
            )
        if max(self.hidden_layers) >= depth or config.get("num_target_layers", depth) != depth:
            raise ModelError(f"{source.name} was made for a model with other layers than this one.")
        for key in ("hidden_size", "vocab_size"):
            if config[key] != getattr(target.args, key):
                raise ModelError(
                    f"{source.name} was made for a model whose {key} is {config[key]}."
                )

    def new_cache(self, target_cache: ModelCache) -> ModelCache:
        return ModelCache([KVCache(window=window) for window in self._windows])

    def fill(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> None:
        context = self.module.hidden_norm(self.module.fc(states))
        for index, block in enumerate(self.module.layers):
            attention: Any = block.self_attn
            keys, values = (
                mx.unflatten(attention[name](context), -1, (-1, attention.head_dim))
                for name in ("k_proj", "v_proj")
            )
            for span, k, v in by_sequence(spans, attention.k_norm(keys), values):
                rotated = attention.rope(heads_first(k), offset=span.position)
                span.cache.layers[index].append(rotated, heads_first(v))

    def step(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> HeadOutput:
        self.fill(tokens, states, spans)
        masks = mx.broadcast_to(self._masks, (len(spans), self.block_size))
        blocks = mx.concatenate([last_rows(tokens, spans)[:, None], masks], axis=1)
        x = self._target.embed(blocks.flatten())
        for index, layer in enumerate(self._layers):
            caches = ModelCache([span.cache.layers[index] for span in spans])
            caches.begin()
            block_spans = [
                Span(span.cache.layers[index], self.block_size + 1, span.position + span.rows)
                for span in spans
            ]
            x = layer(x, block_spans)
            caches.commit(0)
        drafted = self.module.norm(x).reshape(*blocks.shape, -1)[:, 1:]
        return HeadOutput(drafted, states)

    def logits(self, features: mx.array) -> mx.array:
        return self._target.logits(features)
