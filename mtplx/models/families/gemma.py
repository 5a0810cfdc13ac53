"""Gemma 4, and its assistant: a small model that drafts by attending to the trunk's own cache."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from mtplx.kernels import Backend
from mtplx.kernels.interface import Span
from mtplx.models.families.base import Family
from mtplx.models.files.checkpoint import Checkpoint, HeadSource
from mtplx.models.heads.mtp import Head, Step, last_rows
from mtplx.models.layers.attention import attend, by_sequence, heads_first
from mtplx.models.layers.caches import KeyValueCache, ModelCache
from mtplx.models.target import HiddenStates, Segment, Target
from mtplx.models.weights import load_strictly
from mtplx.types import ModelError

ASSISTANTS = {
    5376: "mlx-community/gemma-4-31B-it-assistant-bf16",
    1536: "google/gemma-4-E2B-it-assistant",
}


class PackedAttention(nn.Module):
    """Takes the place of mlx-lm's attention in its decoder layer, with spans for the cache."""

    def __init__(self, attention: Any, drafting: bool) -> None:
        super().__init__()
        self.attention, self.drafting = attention, drafting

    def __call__(self, x: mx.array, mask: None, spans: Sequence[Span], **_: Any) -> tuple[Any, ...]:
        attention = self.attention

        def project(name: str) -> mx.array:
            return mx.unflatten(attention[name](x), -1, (-1, attention.head_dim))

        queries = attention.q_norm(project("q_proj"))
        if attention.has_kv:
            keys = project("k_proj")
            values = attention.v_norm(keys if attention.use_k_eq_v else project("v_proj"))
            mixed = attend(attention, spans, queries, attention.k_norm(keys), values)
        else:
            mixed = mx.concatenate([self._borrow(*own) for own in by_sequence(spans, queries)])
        return attention.o_proj(mixed), None, None

    def _borrow(self, cache: KeyValueCache, queries: mx.array) -> mx.array:
        """Attend to another layer's cache. As in transformers, the assistant stands just past its
        end for every draft, and sees one key more than the window."""
        rows = len(queries)
        position = cache.offset if self.drafting else cache.offset - rows
        rotated = self.attention.rope(heads_first(queries), offset=position)
        mixed = cache.attend(rotated, self.attention.scale, further=int(self.drafting))
        return mixed.swapaxes(1, 2).reshape(rows, -1)


class GemmaTarget(Target):
    def __init__(self, model: Any, kv_bits: int | None) -> None:
        super().__init__(model, model.layers)
        self._kv_bits = kv_bits
        self.owners = [block.self_attn for block in model.layers if block.self_attn.has_kv]
        for block in model.layers:
            block.self_attn = PackedAttention(block.self_attn, drafting=False)

    def new_cache(self) -> ModelCache:
        window = self.model.args.sliding_window
        return ModelCache(
            [
                KeyValueCache(window=window)
                if owner.is_sliding
                else KeyValueCache(bits=self._kv_bits)
                for owner in self.owners
            ]
        )

    def embed(self, tokens: mx.array) -> mx.array:
        scale: float = self.model.model.embed_scale
        return super().embed(tokens) * scale

    def forward(
        self, tokens: mx.array, segments: Sequence[Segment], taps: Sequence[int] = ()
    ) -> HiddenStates:
        body, x, extras, tapped = self.model.model, self.embed(tokens), None, {}
        if body.hidden_size_per_layer_input:
            extras = body._project_per_layer_inputs(x, body._get_per_layer_inputs(tokens))
        for index, (block, owner) in enumerate(zip(body.layers, body.previous_kvs, strict=True)):
            spans = [Span(cache.layers[owner], rows) for cache, rows in segments]
            x = block(x, None, spans, None if extras is None else extras[:, index])[0]
            if index in taps:
                tapped[index] = x
        return HiddenStates(body.norm(x), tapped)

    def logits(self, hidden: mx.array) -> mx.array:
        logits, cap = super().logits(hidden), self.model.final_logit_softcapping
        return gemma4_text.logit_softcap(cap, logits) if cap else logits


class AssistantModule(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        text, trunk_width = config["text_config"], config["backbone_hidden_size"]
        args = gemma4_text.ModelArgs.from_dict(
            {**text, "num_kv_shared_layers": text["num_hidden_layers"]}
        )
        self.pre_projection = nn.Linear(2 * trunk_width, args.hidden_size, bias=False)
        self.post_projection = nn.Linear(args.hidden_size, trunk_width, bias=False)
        self.model: dict[str, Any] = {
            "embed_tokens": nn.Embedding(args.vocab_size, args.hidden_size),
            "layers": [gemma4_text.DecoderLayer(args, i) for i in range(args.num_hidden_layers)],
            "norm": nn.RMSNorm(args.hidden_size, args.rms_norm_eps),
        }
        if config.get("use_ordered_embeddings"):
            self.masked_embedding: dict[str, Any] = {
                "centroids": nn.Linear(args.hidden_size, config["num_centroids"], bias=False),
                "token_ordering": mx.zeros(args.vocab_size, mx.int32),
            }


class BorrowedCache(ModelCache):
    """The assistant writes nothing, so it has nothing to take back."""

    def __init__(self, trunk: ModelCache) -> None:
        super().__init__([])
        self.trunk = trunk


class Assistant(Head):
    def __init__(
        self, source: HeadSource, target: GemmaTarget, backend: Backend, bits: int | None
    ) -> None:
        config, args = source.config, target.model.args
        made_for = (
            config.get("backbone_hidden_size"),
            config.get("text_config", {}).get("vocab_size"),
        )
        if made_for != (args.hidden_size, args.vocab_size):
            raise ModelError(
                f"{source.name} is not this model's assistant: it was made for a width and "
                f"vocabulary of {made_for}, not {(args.hidden_size, args.vocab_size)}."
            )
        self.module, self._embed = AssistantModule(config), target.embed
        weights = {n: w for n, w in source.load().items() if not n.startswith("lm_head.")}
        load_strictly(self.module, weights, target.dtype, f"The assistant in {source.name}")
        backend.prepare(self.module, bits)
        self._best_clusters = config.get("centroid_intermediate_top_k", 0)
        last = {owner.layer_type: index for index, owner in enumerate(target.owners)}
        self._owners = [last[block.layer_type] for block in self.module.model["layers"]]
        for block in self.module.model["layers"]:
            block.self_attn = PackedAttention(block.self_attn, drafting=True)

    def new_cache(self, trunk: ModelCache) -> BorrowedCache:
        return BorrowedCache(trunk)

    def fill(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> None:
        """It has no memory of its own."""

    def step(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> Step:
        module = self.module
        halves = [self._embed(last_rows(tokens, spans)), last_rows(states, spans)]
        x = module.pre_projection(mx.concatenate(halves, axis=-1))
        for block, owner in zip(module.model["layers"], self._owners, strict=True):
            x = block(x, None, [Span(span.cache.trunk.layers[owner], 1) for span in spans])[0]
        x = module.model["norm"](x)
        return Step(self._logits(x), module.post_projection(x))

    def _logits(self, x: mx.array) -> mx.array:
        embedding, clusters = self.module.model["embed_tokens"], self.module.get("masked_embedding")
        if clusters is None:
            logits: mx.array = embedding.as_linear(x)
            return logits
        scores, ordering = clusters["centroids"](x), clusters["token_ordering"]
        best = mx.argpartition(-scores, self._best_clusters - 1)[:, : self._best_clusters]
        ids = ordering.reshape(scores.shape[1], -1)[best].reshape(len(x), -1).astype(mx.int32)
        scored = (embedding(ids) @ x[:, :, None]).squeeze(-1)
        return mx.put_along_axis(mx.full((len(x), len(ordering)), -mx.inf, x.dtype), ids, scored, 1)


class Gemma(Family):
    model_types = ("gemma4", "gemma4_text", "gemma4_unified")

    def classes(self, config: dict[str, Any]) -> tuple[Any, Any]:
        if "text_config" in config:  # mlx-lm reads the vocabulary's size from the top level only
            config.setdefault("vocab_size", config["text_config"].get("vocab_size", 262144))
        return super().classes(config)

    def target(self, model: Any, backend: Backend, kv_bits: int | None) -> Target:
        return GemmaTarget(model.get("language_model", model), kv_bits)

    def head(self, source: HeadSource, target: Target, backend: Backend, bits: int | None) -> Head:
        assert isinstance(target, GemmaTarget)
        return Assistant(source, target, backend, bits)

    def why_no_head(self, checkpoint: Checkpoint) -> str:
        assistant = ASSISTANTS.get(
            checkpoint.text_config["hidden_size"], "with its assistant model"
        )
        return f"Gemma's is a separate download. Add --head {assistant}."
