"""Multi-head latent attention (MLA), with an optional indexer for sparse attention."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from mtplx.kernels.interface import Span
from mtplx.models.layers.attention import by_sequence
from mtplx.models.layers.kv_cache import KVCache
from mtplx.models.layers.qkv import heads_first

MAX_SCORES = 2**26  # attention scores in memory at once, over rows, heads and positions
EXPANDED_FROM = 256  # from this many rows, it is faster to expand the cache into keys and values


class LatentLayer:
    """A decoder layer with latent attention.

    For each position, the KV cache holds the latent concatenated with the rotary key, and then the
    indexer's key if the layer has an indexer.
    """

    def __init__(self, block: Any, previous: "LatentLayer | None" = None) -> None:
        """A layer without an indexer attends to the positions that `previous` selected."""
        self._block, self._attention, self._previous = block, block.self_attn, previous
        self.selections: list[mx.array | None] = []  # each sequence's positions in the last pass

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
        outputs, selections = zip(
            *(self._attend(selected, *own) for selected, own in parts), strict=True
        )
        self.selections = list(selections)
        x = x + attention.o_proj(mx.concatenate(list(outputs)).flatten(1))
        return mx.add(x, block.mlp(block.post_attention_layernorm(x)))

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        self(x, spans)
        self.selections = []

    def _attend(
        self,
        selected: mx.array | None,
        span: Span,
        queries: mx.array,
        latent: mx.array,
        key: mx.array,
        *index: mx.array,
    ) -> tuple[mx.array, mx.array | None]:
        """One sequence's attention output [rows, heads, value_dim], and the selected positions."""
        attention, cache, start = self._attention, span.cache, span.position
        unrotated, rotary = mx.split(heads_first(queries), [attention.qk_nope_head_dim], axis=-1)
        rotary, key = (attention.rope(x, offset=start) for x in (rotary, key[None, None]))
        entries = [mx.concatenate([latent[None, None], key], axis=-1)]
        if index:
            entries.append(attention.indexer.rope(index[1][None, None], offset=start))
        cache.append(*entries)
        cached, *index_keys = (entry[0, 0] for entry in cache.entries())
        if index:
            selected = _select_positions(
                attention.indexer, index[0], index[2], index_keys[0], start
            )
        if selected is None and len(latent) >= EXPANDED_FROM:
            outputs = self._expanded(mx.concatenate([unrotated, rotary], axis=-1), cached)
        else:
            absorbed = mx.concatenate([attention.embed_q(unrotated), rotary], axis=-1)
            latents = self._absorbed(absorbed[0].swapaxes(0, 1), cached, selected)
            outputs = attention.unembed_out(heads_first(latents))
        return outputs[0].swapaxes(0, 1), selected

    def _absorbed(self, queries: mx.array, cached: mx.array, selected: mx.array | None) -> mx.array:
        """Attend to the latents directly, with all heads of all rows in one product.

        mlx-lm does this only for a single row, so it would expand the whole cache in every
        verification pass.
        """
        attention, (rows, heads, width), outputs = self._attention, queries.shape, []
        scores_per_row = (
            heads * len(cached) if selected is None else max(heads, width) * selected.shape[1]
        )
        for chunk, positions in _row_chunks(rows, len(cached), scores_per_row):
            visible = mx.arange(len(cached)) if selected is None else selected[chunk]
            keys = cached if selected is None else cached[visible]
            scores = (queries[chunk] * attention.scale) @ keys.swapaxes(-1, -2)
            scores = mx.where((visible <= positions)[:, None], scores, -mx.inf)
            weights = mx.softmax(scores, axis=-1, precise=True)
            outputs.append(weights @ keys[..., : attention.kv_lora_rank])
        return mx.concatenate(outputs)

    def _expanded(self, queries: mx.array, cached: mx.array) -> mx.array:
        """Expand the cache into keys and values, and run ordinary attention."""
        attention, (_, heads, rows, _), outputs = self._attention, queries.shape, []
        latent, key = mx.split(cached[None, None], [attention.kv_lora_rank], axis=-1)
        unrotated, values = (
            attention.embed_q(latent, transpose=False),
            attention.unembed_out(latent),
        )
        keys = mx.concatenate([unrotated, mx.repeat(key, heads, axis=1)], axis=-1)
        for chunk, _ in _row_chunks(rows, len(cached), heads * len(cached)):
            end = len(cached) - rows + chunk.stop
            visible = queries[:, :, chunk], keys[:, :, :end], values[:, :, :end]
            outputs.append(
                mx.fast.scaled_dot_product_attention(*visible, scale=attention.scale, mask="causal")
            )
        return mx.concatenate(outputs, axis=2)


def _row_chunks(rows: int, length: int, scores_per_row: int) -> Iterator[tuple[slice, mx.array]]:
    """Split the last `rows` of `length` positions into chunks of at most MAX_SCORES scores.

    Yields each chunk's slice of the rows, and its positions as [rows, 1].
    """
    step = max(1, MAX_SCORES // scores_per_row)
    for start in range(0, rows, step):
        stop = min(rows, start + step)
        yield slice(start, stop), mx.arange(length - rows + start, length - rows + stop)[:, None]


def _select_positions(
    indexer: Any, queries: mx.array, weights: mx.array, keys: mx.array, position: int
) -> mx.array | None:
    """The positions that the indexer selects, as [rows, index_topk], or None for all of them.

    An early row's selection may include later positions, which the caller must mask.
    """
    (rows, heads, _), length, selected = queries.shape, len(keys), []
    if length <= indexer.index_topk:
        return None
    queries = indexer.rope(heads_first(queries), offset=position)[0].swapaxes(0, 1)
    queries, weights, keys = (x.astype(mx.float32) for x in (queries, weights, keys))
    for chunk, positions in _row_chunks(rows, length, heads * length):
        scores = (weights[chunk, None] @ mx.maximum(queries[chunk] @ keys.T, 0))[:, 0]
        scores = mx.where(mx.arange(length) <= positions, scores, -mx.inf)
        # Stable sorts, so that neither ties nor the order of sums depend on later rows.
        selected.append(mx.sort(mx.argsort(-scores, axis=-1)[:, : indexer.index_topk], axis=-1))
    return mx.concatenate(selected).astype(mx.int32)
