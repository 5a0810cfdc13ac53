"""Latent attention, with or without an indexer that picks the positions to attend to."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from mtplx.kernels.interface import Span
from mtplx.models.layers.attention import by_sequence, heads_first
from mtplx.models.layers.kv_cache import KVCache

MAX_SCORES = 2**26  # at once, over rows, heads and positions
EXPANDED_FROM = 256  # rows, where it pays to expand the whole cache into keys and values


class LatentLayer:
    """The cache holds each position's latent beside its rotary key, then the indexer's key."""

    def __init__(self, block: Any, previous: "LatentLayer | None" = None) -> None:
        """A layer with no indexer of its own attends where the `previous` one did."""
        self._block, self._attention, self._previous = block, block.self_attn, previous
        self.selections: list[mx.array | None] = []  # in the last pass, for each sequence

    def new_cache(self) -> KVCache:
        return KVCache()

    def __call__(self, x: mx.array, spans: Sequence[Span], *side_inputs: mx.array) -> mx.array:
        block, attention, indexer = self._block, self._attention, self._attention.get("indexer")
        normed = block.input_layernorm(x)
        if "q_proj" in attention:
            queries = attention.q_proj(normed)
        else:
            reduced = attention.q_a_layernorm(attention.q_a_proj(normed))
            queries = attention.q_b_proj(reduced)
        latent, key = mx.split(attention.kv_a_proj_with_mqa(normed), [attention.kv_lora_rank], -1)
        packed = [mx.unflatten(queries, -1, (attention.num_heads, -1))]
        packed += [attention.kv_a_layernorm(latent), key]
        if indexer is not None:
            packed += [mx.unflatten(indexer.wq_b(reduced), -1, (indexer.n_heads, -1))]
            packed += [indexer.k_norm(indexer.wk(normed)), indexer.weights_proj(normed)]
        inherited = self._previous.selections if self._previous else [None] * len(spans)
        parts = zip(inherited, by_sequence(spans, *packed), strict=True)
        mixed, selections = zip(*(self._mix(chosen, *own) for chosen, own in parts), strict=True)
        self.selections = list(selections)
        x = x + attention.o_proj(mx.concatenate(list(mixed)).flatten(1))
        return mx.add(x, block.mlp(block.post_attention_layernorm(x)))

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        self(x, spans)
        self.selections = []

    def _mix(
        self,
        chosen: mx.array | None,
        span: Span,
        queries: mx.array,
        latent: mx.array,
        key: mx.array,
        *index: mx.array,
    ) -> tuple[mx.array, mx.array | None]:
        """One sequence's [rows, heads, value_dim], and the positions that each row chose."""
        attention, cache, start = self._attention, span.cache, span.position
        plain, rotary = mx.split(heads_first(queries), [attention.qk_nope_head_dim], axis=-1)
        rotary, key = (attention.rope(x, offset=start) for x in (rotary, key[None, None]))
        entries = [mx.concatenate([latent[None, None], key], axis=-1)]
        if index:
            entries.append(attention.indexer.rope(index[1][None, None], offset=start))
        cache.append(*entries)
        held, *index_keys = (part[0, 0] for part in cache.entries())
        if index:
            chosen = _choose(attention.indexer, index[0], index[2], index_keys[0], start)
        if chosen is None and len(latent) >= EXPANDED_FROM:
            mixed = self._expanded(mx.concatenate([plain, rotary], axis=-1), held)
        else:
            absorbed = mx.concatenate([attention.embed_q(plain), rotary], axis=-1)
            latents = self._absorbed(absorbed[0].swapaxes(0, 1), held, chosen)
            mixed = attention.unembed_out(heads_first(latents))
        return mixed[0].swapaxes(0, 1), chosen

    def _absorbed(self, queries: mx.array, held: mx.array, chosen: mx.array | None) -> mx.array:
        """All heads of all rows read the latents in one product. mlx-lm does so for a single row
        only, and would expand the whole cache in every verify pass."""
        attention, (rows, heads, width), mixed = self._attention, queries.shape, []
        each = heads * len(held) if chosen is None else max(heads, width) * chosen.shape[1]
        for part, positions in _parts(rows, len(held), each):
            seen = mx.arange(len(held)) if chosen is None else chosen[part]
            keys = held if chosen is None else held[seen]
            scores = (queries[part] * attention.scale) @ keys.swapaxes(-1, -2)
            scores = mx.where((seen <= positions)[:, None], scores, -mx.inf)
            weights = mx.softmax(scores, axis=-1, precise=True)
            mixed.append(weights @ keys[..., : attention.kv_lora_rank])
        return mx.concatenate(mixed)

    def _expanded(self, queries: mx.array, held: mx.array) -> mx.array:
        attention, (_, heads, rows, _), mixed = self._attention, queries.shape, []
        latent, key = mx.split(held[None, None], [attention.kv_lora_rank], axis=-1)
        plain, values = attention.embed_q(latent, transpose=False), attention.unembed_out(latent)
        keys = mx.concatenate([plain, mx.repeat(key, heads, axis=1)], axis=-1)
        for part, _ in _parts(rows, len(held), heads * len(held)):
            end = len(held) - rows + part.stop
            seen = queries[:, :, part], keys[:, :, :end], values[:, :, :end]
            mixed.append(
                mx.fast.scaled_dot_product_attention(*seen, scale=attention.scale, mask="causal")
            )
        return mx.concatenate(mixed, axis=2)


def _parts(rows: int, length: int, scores_each: int) -> Iterator[tuple[slice, mx.array]]:
    """A few rows at a time, with their positions [rows, 1]. They are the last of `length`."""
    step = max(1, MAX_SCORES // scores_each)
    for start in range(0, rows, step):
        stop = min(rows, start + step)
        yield slice(start, stop), mx.arange(length - rows + start, length - rows + stop)[:, None]


def _choose(
    indexer: Any, queries: mx.array, weights: mx.array, keys: mx.array, position: int
) -> mx.array | None:
    """[rows, index_topk] positions, or None for all. An early row's may lie in its future."""
    (rows, heads, _), length, chosen = queries.shape, len(keys), []
    if length <= indexer.index_topk:
        return None
    queries = indexer.rope(heads_first(queries), offset=position)[0].swapaxes(0, 1)
    queries, weights, keys = (x.astype(mx.float32) for x in (queries, weights, keys))
    for part, positions in _parts(rows, length, heads * length):
        scores = (weights[part, None] @ mx.maximum(queries[part] @ keys.T, 0))[:, 0]
        scores = mx.where(mx.arange(length) <= positions, scores, -mx.inf)
        # Stable sorts, so that neither ties nor the order of sums depend on later rows.
        chosen.append(mx.sort(mx.argsort(-scores, axis=-1)[:, : indexer.index_topk], axis=-1))
    return mx.concatenate(chosen).astype(mx.int32)
