"""Time hybrid Qwen and a mixture of experts on a CPU, against the limit that memory sets.

python benchmarks/hybrid.py [--bits 4] [--model dense] [--folder FOLDER]

The weights are random. `dense` has Qwen3.5-0.8B's shapes. `experts` has the wiring of Qwen3.5's
mixtures at a smaller size. A pass's limit is the bytes that it must read over the memory bandwidth,
which is measured between the passes. Those bytes are the matrices, the chosen experts, the
recurrent state and the KV cache.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from bandwidth_limit import print_decoding, start_reply
from mlx_lm.models import qwen3_5
from random_checkpoints import write_checkpoint

import mtplx
from mtplx.kernels.cpu.experts import PackedExperts
from mtplx.kernels.cpu.modules import PackedMatrix
from mtplx.kernels.interface import Span
from mtplx.model import Model
from mtplx.models.decoder import DecoderTarget
from mtplx.models.target import ForwardBatch

DENSE: dict[str, Any] = {
    "model_type": "qwen3_5_text", "vocab_size": 248320, "tie_word_embeddings": True,
    "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24,
    "full_attention_interval": 4, "num_attention_heads": 8, "num_key_value_heads": 2,
    "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6, "max_position_embeddings": 262144, "eos_token_id": 0,
}  # fmt: skip
# A small vocabulary, so that the experts are most of what a pass reads.
EXPERTS = DENSE | {
    "model_type": "qwen3_5_moe_text", "vocab_size": 32768, "num_hidden_layers": 12,
    "num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}  # fmt: skip
CONFIGS = {"dense": DENSE, "experts": EXPERTS}
PROMPT_TOKENS, REPEATS = 256, 15
SHORT_PROMPT_TOKENS = 32  # before the timed decoding
VERIFY_ROWS = (1, 2, 4, 8)


class Passes:
    """Verify passes after a prompt, of which each keeps half of its rows."""

    def __init__(self, model: Model) -> None:
        self._model, self._random = model, np.random.default_rng(0)
        self._cache, self._position = model.loaded.target.new_cache(), 0
        self.prefill_seconds = self.seconds(PROMPT_TOKENS, PROMPT_TOKENS)

    def tokens(self, count: int) -> list[int]:
        return list(self._random.integers(self._model.loaded.vocabulary_size, size=count).tolist())

    def seconds(self, rows: int, kept: int) -> float:
        is_prompt = not self._position
        span = Span(self._cache, rows, self._position)
        batch = ForwardBatch(mx.array(self.tokens(rows)), [span], range(1 if is_prompt else rows))
        start = time.perf_counter()
        if not is_prompt:
            self._cache.begin()
        logits = self._model.loaded.target.forward(batch).logits
        assert logits is not None
        self._model.platform.device.wait([logits, *self._cache.arrays()])
        if not is_prompt:
            self._cache.commit(kept)
        self._position += kept
        return time.perf_counter() - start

    def bytes_of_one_row(self) -> float:
        target, footprint = self._model.loaded.target, self._cache.footprint()
        assert isinstance(target, DecoderTarget)
        # The embedding counts too, since it is also the output layer.
        matrices = sum(m.matrix.bytes for m in target.model.modules() if type(m) is PackedMatrix)
        experts = sum(
            module.matrix.bytes / module.num_experts * target.args.num_experts_per_tok
            for module in target.model.modules()
            if isinstance(module, PackedExperts)
        )
        # `fixed` counts the state before a pass and the state after it.
        caches = footprint.fixed / 2 + footprint.per_token * SHORT_PROMPT_TOKENS
        return float(matrices + experts + caches)


def measure(name: str, folder: Path) -> None:
    model = mtplx.load(str(folder), cache_prompt=False)
    passes = Passes(model)
    print(name)
    print(f"  prefill: {PROMPT_TOKENS / passes.prefill_seconds:.0f} tokens a second")
    reply = start_reply(model, passes.tokens(SHORT_PROMPT_TOKENS))
    print_decoding(model, reply, passes.bytes_of_one_row())
    by_rows: dict[int, list[float]] = {rows: [] for rows in VERIFY_ROWS}
    for _ in range(REPEATS):
        for rows, times in by_rows.items():
            times.append(passes.seconds(rows, (rows + 1) // 2))
    for rows, times in by_rows.items():
        print(f"  a pass of {rows}: {1000 * statistics.median(times):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=CONFIGS, nargs="+", default=list(CONFIGS))
    parser.add_argument("--bits", type=int, choices=(4, 8), nargs="+", default=[8, 4])
    parser.add_argument("--folder", type=Path, help="keep the checkpoints here, for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.model:
            for bits in arguments.bits:
                folder = (arguments.folder or Path(temporary)) / f"{name}-{bits}"
                if not folder.exists():
                    stock = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(CONFIGS[name]))
                    write_checkpoint(folder, CONFIGS[name], stock.parameters(), bits)
                measure(f"{name}, {bits} bits", folder)


if __name__ == "__main__":
    main()
