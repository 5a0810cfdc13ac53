"""Graph nodes in one draft step of a Qwen head, with and without the Metal kernels.

The graph is traced and never run, so this works without a Mac. It takes a model, as --model does.
"""

import sys
from collections import Counter
from typing import Any

import mlx.core as mx

from mtplx.kernels.interface import Span
from mtplx.kernels.metal.backend import MetalBackend
from mtplx.kernels.sampling import SamplingParams
from mtplx.kernels.stock import StockBackend
from mtplx.kernels.validator import KernelValidator
from mtplx.model import LoadConfig
from mtplx.models import loader
from mtplx.settings.schema import ModelSettings

# These only describe memory in another way, and launch nothing.
VIEWS = {"Broadcast", "ExpandDims", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}


class Trusting(KernelValidator):
    def run(self, name: str, case: Any, kernel: Any, reference: Any, *arguments: Any) -> Any:
        return (kernel if name != "compile" and self.is_on(name) else reference)(*arguments)


def count(files: loader.ModelFiles, backend: StockBackend) -> Counter[str]:
    backend.gate = Trusting()
    model = loader.load(files, backend)
    head, width = model.head, files.checkpoint.text_config["hidden_size"]
    assert head, "this model has no head"
    cache, nodes = head.new_cache(model.target.new_cache()), Counter[str]()
    inputs = mx.array([0]), mx.zeros((1, width), model.target.dtype)
    backend.gate.unused = set(backend.kernels)
    head.fill(*inputs, [Span(cache, 1)])
    mx.eval(cache.arrays())
    backend.gate.unused = set()

    def step(token: mx.array, state: mx.array) -> Any:
        logits = head.step(token, state, [Span(cache, 1)]).logits
        return backend.sample(logits, [SamplingParams(0.6, 20, 0.95, 0.0, 1)])

    mx.export_function(
        lambda e: nodes.update([e["name"]] if e["type"] == "primitive" else []), step, *inputs
    )
    return nodes


if __name__ == "__main__":
    files = LoadConfig(ModelSettings(model=sys.argv[1] if sys.argv[1:] else None)).files
    for name, backend in (("stock", StockBackend()), ("kernels", MetalBackend())):
        nodes = count(files, backend)
        working = sum(number for kind, number in nodes.items() if kind not in VIEWS)
        print(f"{name}: {nodes.total()} nodes, {working} without views")
