"""Tensor parallelism: keep one rank's share of a model, by mlx-lm's own `shard`."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers import distributed

from mtplx.kernels.modules import replace_modules
from mtplx.models.families.base import Family
from mtplx.types import ModelError

_SPLIT_OUTPUTS = distributed.AllToShardedLinear, distributed.QuantizedAllToShardedLinear
_SPLIT_INPUTS = distributed.ShardedToAllLinear, distributed.QuantizedShardedToAllLinear


class RowParallelLinear(nn.Module):
    """A linear layer of which each rank has some inputs."""

    def __init__(self, local: Any, group: Any) -> None:
        super().__init__()
        self.local, self._group = local, group
        if "bias" in local:
            self.bias = local.pop("bias")

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.distributed.all_sum(self.local(x), group=self._group)
        return y + self.bias if "bias" in self else y


def _plain(module: Any) -> Any:
    """MLX's sharded layers as ordinary ones, which can be quantized, joined and packed."""
    if not isinstance(module, (*_SPLIT_OUTPUTS, *_SPLIT_INPUTS)):
        return module
    if "scales" in module:
        size = module.group_size
        local = nn.QuantizedLinear(size, 1, False, size, module.bits, module.mode)
    else:
        local = nn.Linear(1, 1, bias=False)
    for name, tensor in module.parameters().items():
        local[name] = tensor
    return RowParallelLinear(local, module.group) if isinstance(module, _SPLIT_INPUTS) else local


def shard(model: Any, family: Family, group: Any, name: str) -> None:
    """The weights are still lazy, so the other ranks' shares are never kept."""
    text, ranks = model.get("language_model", model), group.size()
    output = text.get("lm_head")
    try:
        if uneven := [count for count in family.heads_to_split(text.args, ranks) if count % ranks]:
            raise ValueError(f"it has layers of {uneven[0]} heads")
        family.shard(model, group)
    except (ValueError, AssertionError) as error:
        raise ModelError(f"{name} does not split evenly into {ranks} ranks: {error}.") from error
    if output is not None:  # the drafter needs it whole, and only rank 0 needs it at all
        text.lm_head = nn.Identity() if group.rank() else output
    replace_modules(model, _plain)
