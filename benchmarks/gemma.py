"""Time Gemma on a CPU, with and without fused layers, against the limit that memory sets.

python benchmarks/gemma.py [--model 3-270m] [--folder FOLDER]

The weights are random, in the published shapes. The prompt is longer than the sliding window. A
token's limit is the bytes of the matrices and the KV cache that it reads, over the memory
bandwidth, which is measured every few tokens.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from bandwidth_limit import print_decoding, start_reply, time_per_token
from mlx_lm.utils import _get_classes
from random_checkpoints import write_checkpoint

import mtplx
from mtplx.kernels.cpu.modules import FusedLayer
from mtplx.kernels.cpu.registry import CpuKernels
from mtplx.model import Model
from mtplx.models.decoder import DecoderTarget
from mtplx.stats import Piece
from mtplx.tuning.limits import pass_work

PROMPT_TOKENS = 600
COMMON = {"vocab_size": 262144, "head_dim": 256, "num_key_value_heads": 1, "sliding_window": 512}
GEMMA3 = COMMON | {"model_type": "gemma3_text", "num_attention_heads": 4}
CONFIGS: dict[str, dict[str, Any]] = {
    "3-270m": GEMMA3 | {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18},
    "3-1b": GEMMA3 | {"hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26},
    "4-e2b": COMMON | {
        "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144,
        "num_hidden_layers": 35, "num_attention_heads": 8, "global_head_dim": 512,
        "num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 256,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    },
}  # fmt: skip
BITS = {"3-270m": 8, "3-1b": 8, "4-e2b": 4}


def parameters_of(config: dict[str, Any]) -> Any:
    model_class, args_class = _get_classes(config)
    parameters = model_class(args_class.from_dict(config)).parameters()
    parameters.pop("lm_head", None)  # the embedding is the output layer
    return parameters


def prefill(model: Model) -> Iterator[Piece]:
    """Print the speed of prefill, and return the rest of the reply."""
    prompt = np.random.default_rng(0).integers(COMMON["vocab_size"], size=PROMPT_TOKENS).tolist()
    started = time.perf_counter()
    reply = start_reply(model, prompt)
    print(f"  prefill: {PROMPT_TOKENS / (time.perf_counter() - started):.0f} tokens a second")
    return reply


def bytes_per_token(model: Model) -> int:
    """A cache that several layers share is counted for each of them."""
    target, kernels = model.loaded.target, model.platform.kernels
    assert isinstance(target, DecoderTarget) and isinstance(kernels, CpuKernels)
    page: int = kernels.library.page
    work = pass_work(model)
    assert work is not None
    total = work.weight_bytes
    for layer in target.layers:
        assert isinstance(layer, FusedLayer)
        total += (layer.window or PROMPT_TOKENS) * layer.kernel.page_size // page * mx.float16.size
    return total


def measure(name: str, folder: Path) -> None:
    model = mtplx.load(str(folder), cache_prompt=False)
    print(f"{name}, {BITS[name]} bits")
    print_decoding(model, prefill(model), bytes_per_token(model))
    model.unload()


def measure_unfused(name: str, folder: Path) -> None:
    print(f"{name}, on the slower path")
    with mock.patch.object(FusedLayer, "covers", return_value=False):
        reply = prefill(mtplx.load(str(folder), cache_prompt=False))
        print(f"  decoding: {1 / time_per_token(reply):.1f} tokens a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=CONFIGS, nargs="+", default=list(CONFIGS))
    parser.add_argument("--folder", type=Path, help="keep the checkpoints here, for the next run")
    parser.add_argument("--unfused", action="store_true", help="time the slower path, once")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.model:
            folder = (arguments.folder or Path(temporary)) / name
            if not folder.exists():
                write_checkpoint(folder, CONFIGS[name], parameters_of(CONFIGS[name]), BITS[name])
            (measure_unfused if arguments.unfused else measure)(name, folder)


if __name__ == "__main__":
    main()
