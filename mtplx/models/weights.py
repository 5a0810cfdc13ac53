"""Put stored tensors into modules, strictly."""

import re
from collections import defaultdict
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import infer_quant_config

from mtplx.kernels.quantization import group_size_for
from mtplx.types import ModelError

Weights = dict[str, mx.array]
FULL_PRECISION = "e_score_correction_bias"  # large values whose small differences pick experts
FP8_BLOCK = 128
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


def from_fp8(weights: Weights, dtype: mx.Dtype) -> Weights:
    """Undo DeepSeek's 8-bit floats, which have a scale for each square block."""
    plain = {name: w for name, w in weights.items() if not name.endswith("_scale_inv")}
    for name in plain:
        if (scales := weights.get(f"{name}_scale_inv")) is not None:
            rows, columns = plain[name].shape
            if scales.shape != (-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK)):
                raise ModelError(f"{name} is not scaled in blocks of {FP8_BLOCK}.")
            spread = mx.repeat(mx.repeat(scales, FP8_BLOCK, 0), FP8_BLOCK, 1)[:rows, :columns]
            plain[name] = (mx.from_fp8(plain[name], mx.float32) * spread).astype(dtype)
    return plain


def quantize(name: str, weight: mx.array, bits: int) -> Weights:
    """A matrix under MLX's three names, or as it is where no group size divides its width."""
    if not (size := group_size_for(weight)):
        return {name: weight}
    names = (name.removesuffix("weight") + part for part in ("weight", "scales", "biases"))
    return dict(zip(names, mx.quantize(weight, size, bits), strict=True))


def adopt_quantization(module: Any, weights: Weights) -> None:
    """Quantize the parts of an empty module that have scales, as the tensors' shapes say."""

    def layout(path: str, child: Any) -> Any:
        stored = {f"{path}.scales", f"{path}.weight"} <= weights.keys()
        return (
            hasattr(child, "to_quantized") and stored and infer_quant_config(path, child, weights)
        )

    nn.quantize(module, class_predicate=layout)


def load_strictly(module: Any, weights: Weights, dtype: mx.Dtype, what: str) -> None:
    """Load a head, in the target's float type: a mix of two would promote everything to float32."""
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
    module.load_weights([(n, w) for n, w in weights.items() if n.endswith(FULL_PRECISION)], False)
    module.eval()
