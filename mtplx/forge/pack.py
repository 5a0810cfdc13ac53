"""Write a trained head as a pack, with its card."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import tomli_w

from mtplx.files import replacing, write_atomically
from mtplx.forge.evaluate import DEPTH, Acceptance
from mtplx.forge.start import aux_layers
from mtplx.forge.teacher import Teacher
from mtplx.kernels.quantization import group_size_for
from mtplx.model import Model
from mtplx.models.files.checkpoint import HEAD_FORMAT
from mtplx.models.files.packs import PACK_FORMAT
from mtplx.models.heads.mtp import TARGET_KEYS
from mtplx.models.weights import Weights, quantize

HEAD_FILE, CARD_FILE, PACK_FILE = FILES = ("mtp.safetensors", "README.md", "pack.toml")


@dataclass(frozen=True, kw_only=True)
class Card:
    trunk: str
    prompts: str
    answers: int
    tokens: int
    passes: float  # over those tokens
    minutes: float
    machine: str
    held_out: int
    acceptance: dict[str, Acceptance]  # by the head's precision
    confidence_scale: float
    draft_temperature: float

    def __str__(self) -> str:
        rows = [
            f"| {name} | {' | '.join(f'{share:.1%}' for share in by_depth)} | {per_pass:.2f} |"
            for name, (by_depth, per_pass) in self.acceptance.items()
        ]
        lines = [
            f"# An MTP head for {_literal(self.trunk)}\n",
            "Made by `mtplx forge`. Give this folder to any mtplx command as `--model`.\n",
            f"- Data: the model's own {self.answers:,} answers to {self.prompts}, "
            f"{self.tokens:,} tokens in all, each learnt from {self.passes:.1f} times.",
            f"- Time: {self.minutes:.1f} minutes on {self.machine}.",
            "- Licence: the head is derived from that model, whose licence applies to it.\n",
            f"Greedy acceptance on {self.held_out} held-out prompts from the same source, in "
            f"rounds of {DEPTH} drafts, each given\nthose before it. The file is int8.\n",
            f"| Head | {' | '.join(f'Draft {n + 1}' for n in range(DEPTH))} | Tokens a pass |",
            "|---" * (DEPTH + 2) + "|",
        ]
        return "\n".join([*lines, *rows, ""])


def _literal(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def rounded(weights: Weights, bits: int) -> Weights:
    """What the matrices become at that many bits."""

    def through(name: str, weight: mx.array) -> mx.array:
        if weight.ndim < 2 or not (size := group_size_for(weight)):
            return weight
        codes, scales, biases = quantize(name, weight.astype(mx.float16), bits).values()
        return mx.dequantize(codes, scales, biases, size, bits).astype(mx.float32)

    return {name: through(name, weight) for name, weight in weights.items()}


def write_pack(folder: Path, model: Model, weights: Weights, common: Any, card: Card) -> None:
    """Qwen's tensor names, with matrices in int8. pack.toml comes last, and makes it a pack."""
    args, files = Teacher.of(model.loaded).target.args, model.files
    tensors = {"draft_vocab": mx.array(np.sort(common), mx.int32)}
    for name, weight in weights.items():
        if weight.ndim == 2:
            tensors |= quantize(f"mtp.{name}", weight.astype(mx.float16), 8)
        else:  # the head's states are normalised when they are fed back, so scaling them is safe
            scaled = name in ("norm.weight", "copy_bonuses")
            tensors[f"mtp.{name}"] = weight * card.confidence_scale if scaled else weight
    metadata = {
        "mtplx_head_format": str(HEAD_FORMAT),
        "mtplx_taps": " ".join(map(str, aux_layers(args.num_hidden_layers))),
        "mtp_norm_encoding": "absolute",
        "trunk_config": json.dumps({key: getattr(args, key) for key in TARGET_KEYS}),
    }
    with replacing(folder / HEAD_FILE) as fresh:
        mx.save_safetensors(str(fresh), tensors, metadata)
    write_atomically(folder / CARD_FILE, str(card))
    table = {
        **{"format": PACK_FORMAT, "trunk": card.trunk, "head": HEAD_FILE},
        "quantize": str(files.bits or "none"),
        **{"mtp_depth_max": DEPTH, "mtp_depth_default": 2},
        **{"draft_temperature": card.draft_temperature, "sampling": files.sampling},
    }
    write_atomically(folder / PACK_FILE, tomli_w.dumps(table))
