"""Put stored tensors into modules, strictly."""

import re
from collections import defaultdict
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import infer_quant_config

from mtplx.types import ModelError

Weights = dict[str, mx.array]
_EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(\w+_proj\.\w+)")


def stack_experts(weights: Weights, width: int) -> Weights:
    """Per-expert or fused experts as mlx-lm's `switch_mlp`."""
    stacked = dict(weights)
    experts: dict[str, Weights] = defaultdict(dict)
    for name in weights:
        if match := _EXPERT.fullmatch(name):
            experts[f"{match[1]}.switch_mlp.{match[3]}"][match[2]] = stacked.pop(name)
        elif name.endswith(".experts.gate_up_proj"):
            mlp = name.removesuffix(".experts.gate_up_proj")
            if f"{mlp}.experts.down_proj" not in stacked:
                continue  # left for the strict check to name
            both, down = stacked.pop(name), stacked.pop(f"{mlp}.experts.down_proj")
            if both.shape[2] != width or down.shape[1] != width:
                both, down = both.swapaxes(1, 2), down.swapaxes(1, 2)
            for part, tensor in zip(
                ("gate", "up", "down"), (*mx.split(both, 2, 1), down), strict=True
            ):
                stacked[f"{mlp}.switch_mlp.{part}_proj.weight"] = mx.contiguous(tensor)
    for name, numbered in experts.items():
        stacked[name] = mx.stack([numbered[number] for number in sorted(numbered, key=int)])
    return stacked


def adopt_quantization(module: Any, weights: Weights) -> None:
    """Quantize the parts of an empty module that have scales, as the tensors' shapes say."""

    def layout(path: str, child: Any) -> Any:
        stored = {f"{path}.scales", f"{path}.weight"} <= weights.keys()
        return (
            hasattr(child, "to_quantized") and stored and infer_quant_config(path, child, weights)
        )

    nn.quantize(module, class_predicate=layout)


def load_strictly(module: Any, weights: Weights, dtype: mx.Dtype, what: str) -> None:
    """Load a head, in the trunk's float type: a mix of two would promote everything to float32."""
    try:
        adopt_quantization(module, weights)
    except (ValueError, ZeroDivisionError) as error:
        raise ModelError(f"{what} does not fit this model: {error}") from error
    wanted = {name: tensor.shape for name, tensor in tree_flatten(module.parameters())}
    faults = [f"{name} is missing" for name in sorted(wanted.keys() - weights.keys())]
    faults += [f"{name} is unexpected" for name in sorted(weights.keys() - wanted.keys())]
    faults += [
        f"{name} has shape {weights[name].shape}, not {shape}"
        for name, shape in wanted.items()
        if name in weights and weights[name].shape != shape
    ]
    if faults:
        more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        raise ModelError(
            f"{what} does not fit this model: {faults[0]}{more}. Use the head made for it."
        )
    module.load_weights(list(weights.items()))
    module.set_dtype(dtype)
    module.eval()
