"""Qwen's gated-delta layer, with a rollback that replays the recurrence and no weights."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mtplx.kernels import Backend, recurrence
from mtplx.kernels.interface import Arrays, Footprint, Run, Snapshot, Span
from mtplx.kernels.recurrence import DeltaInputs, RecurrentState
from mtplx.models.layers.attention import by_sequence


class DeltaCache:
    """A state for each drafted row would be too large, so rows are recorded and replayed.

    Replay waits for the next pass, where a backend may do both in one launch.
    """

    def __init__(self, net: Any, backend: Backend) -> None:
        self._net, self._backend = net, backend
        self._memory: RecurrentState | None = None
        self._pending_replay: tuple[DeltaInputs, int] | None = (
            None  # rows, and how many the memory still lacks
        )
        self._recorded: list[DeltaInputs] | None = None  # since `begin`
        self._ahead: RecurrentState | None = (
            None  # after all of those, where that has been worked out
        )

    def advance(self, rows: DeltaInputs) -> mx.array:
        net, recorded = self._net, self._recorded
        memory = self._memory = self._memory or recurrence.blank(net, rows.mixed.dtype)
        if not recorded and self._backend.replays(net, len(rows.mixed)):
            old, kept = self._pending_replay or (rows, 0)
            out, self._memory = self._backend.replay(net, memory, old, kept, rows, recorded is None)
            self._pending_replay = None
        elif recorded is None:
            out, self._memory = recurrence.advance(net, self._settled(), rows)
        else:
            if recorded and not self._ahead:
                _, self._ahead = recurrence.advance(net, memory, recorded[0])
            out, self._ahead = recurrence.advance(net, self._ahead or self._settled(), rows)
        if recorded is not None:
            recorded.append(rows)
        return out

    def _settled(self) -> RecurrentState:
        assert self._memory
        if self._pending_replay:
            (rows, kept), recorded = self._pending_replay, self._recorded
            self._pending_replay = self._recorded = (
                None  # so that these rows are settled, not recorded
            )
            self.advance(rows.first(kept))
            self._recorded = recorded
        return self._memory

    def begin(self) -> None:
        self._recorded = []

    def commit(self, kept: int) -> None:
        assert self._recorded is not None
        if kept:
            rows = DeltaInputs(
                *(mx.concatenate(list(parts)) for parts in zip(*self._recorded, strict=True))
            )
            if self._ahead and kept == len(rows.mixed):
                self._memory = self._ahead
            else:
                self._pending_replay = rows, kept
        self._recorded = self._ahead = None

    def arrays(self) -> list[mx.array]:
        return list(self._settled()) if self._memory else []

    def footprint(self) -> Footprint:
        """A verify pass holds the state before it as well as after."""
        return Footprint(fixed=2 * sum(array.nbytes for array in self.arrays()))

    def snapshot(self, start: int) -> Snapshot:
        return Snapshot({}, self._settled()._asdict())

    def restore(self, runs: Sequence[Run], state: Arrays) -> None:
        self._memory = RecurrentState(**state)


class DeltaLayer:
    def __init__(self, block: Any, backend: Backend) -> None:
        self._block, self._net, self._backend = block, block.linear_attn, backend

    def new_cache(self) -> DeltaCache:
        return DeltaCache(self._net, self._backend)

    def _project(self, x: mx.array) -> tuple[mx.array, ...]:
        """The convolution's input, the output gate, and the decay and write strengths."""
        net = self._net
        if "in_proj_qkv" in net:
            return net.in_proj_qkv(x), net.in_proj_z(x), net.in_proj_a(x), net.in_proj_b(x)
        # Qwen3-Next interleaves the same projections by key head.
        *qkv, z, b, a = net.fix_query_key_value_ordering(
            net.in_proj_qkvz(x[None]), net.in_proj_ba(x[None])
        )
        return mx.concatenate([part.reshape(len(x), -1) for part in qkv], axis=-1), z, a[0], b[0]

    def __call__(self, x: mx.array, spans: Sequence[Span]) -> mx.array:
        block, net = self._block, self._net
        mixed, gate, a, b = self._project(block.input_layernorm(x))
        out = mx.concatenate(
            [
                cache.advance(DeltaInputs(*parts))
                for cache, *parts in by_sequence(spans, mixed, a, b)
            ]
        )
        out = net.out_proj(net.norm(out, gate.reshape(out.shape)).reshape(len(x), -1))
        if (group := getattr(net, "sharding_group", None)) is not None:
            out = mx.distributed.all_sum(out, group=group)
        x = x + out
        return mx.add(x, block.mlp(block.post_attention_layernorm(x)))

    def fill(self, x: mx.array, spans: Sequence[Span]) -> None:
        self(x, spans)
