"""Write a trained head as a model pack, with a model card."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import mlx.core as mx
import numpy as np
import tomli_w

from mtplx.files import replacing, write_atomically
from mtplx.kernels.quantization import group_size_for
from mtplx.model import Model
from mtplx.models.files.checkpoint import HEAD_FORMAT
from mtplx.models.files.packs import PACK_FORMAT
from mtplx.models.heads.mtp_recipe import TARGET_KEYS
from mtplx.models.weights import Weights, quantize
from mtplx.training.evaluate import DEPTH, LOGIT_GAINS, Acceptance
from mtplx.training.teacher import Teacher

HEAD_FILE, CARD_FILE, PACK_FILE = FILES = ("mtp.safetensors", "README.md", "pack.toml")


class HeadFile(NamedTuple):
    """A trained head, as it is stored."""

    weights: Weights
    draft_vocabulary: Any  # None if it drafts from the whole vocabulary
    metadata: dict[str, str]
    depth_max: int
    depth_default: int


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """How a head was made and how well it drafts. The fields are the keys of `forge --json`."""

    MAKER: ClassVar[str] = "`mtplx forge`"

    trunk: str  # the target model
    prompts: str
    answers: int
    tokens: int
    passes: float  # epochs over those tokens
    minutes: float
    machine: str
    held_out: int
    acceptance: dict[str, Acceptance]  # by a new head's precision, or before and after training
    confidence_scale: float
    draft_temperature: float

    def __str__(self) -> str:
        """The card as Markdown."""
        drafts = [f"Draft {number}" for number in range(1, DEPTH + 1)]
        table = [["Head", *drafts, "Tokens per forward pass"], ["---"] * (DEPTH + 2)]
        for version, (by_depth, tokens_per_forward) in self.acceptance.items():
            rates = [f"{rate:.1%}" for rate in by_depth]
            table.append([version, *rates, f"{tokens_per_forward:.2f}"])
        lines = [
            f"# An MTP head for {_markdown_code(self.trunk)}",
            "",
            f"{self.MAKER} made this pack. Give its folder to any mtplx command as `--model`.",
            "",
            f"- The head was trained for {self.passes:.1f} epochs on the model's own "
            f"{self.answers:,} answers to {self.prompts}, which hold {self.tokens:,} tokens.",
            f"- Forging took {self.minutes:.1f} minutes on {self.machine}.",
            "- The head is derived from the model, so the model's licence applies to it.",
            "",
            f"The table gives greedy acceptance rates on {self.held_out} held-out prompts from the "
            f"same source, with {DEPTH} draft tokens in each round.",
            "Each rate counts only the rounds whose earlier draft tokens were accepted. "
            + self._which_is_stored(),
            "",
            *(f"| {' | '.join(cells)} |" for cells in table),
        ]
        return "\n".join(lines) + "\n"

    def _which_is_stored(self) -> str:
        if "int8" in self.acceptance:
            return "The head is stored in int8."
        original, trained = (self.acceptance[name] for name in ("original", "trained"))
        if trained.tokens_per_forward <= original.tokens_per_forward:
            return "The pack holds the trained head, which is no better here. Prefer the original."
        return "The pack holds the trained head, which started from the original one."


def _markdown_code(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def quantized_copy(weights: Weights, bits: int) -> Weights:
    """The weights after each matrix is quantized to `bits` and dequantized again."""

    def round_trip(name: str, weight: mx.array) -> mx.array:
        if weight.ndim < 2 or not (size := group_size_for(weight)):
            return weight
        codes, scales, biases = quantize(name, weight.astype(mx.float16), bits).values()
        return mx.dequantize(codes, scales, biases, size, bits).astype(mx.float32)

    return {name: round_trip(name, weight) for name, weight in weights.items()}


def write_pack(folder: Path, model: Model, head: HeadFile, card: ModelCard) -> None:
    """Write the head under Qwen's tensor names, then its card and pack.toml.

    pack.toml is written last, so an incomplete folder is never taken for a pack.
    """
    args, files = Teacher.of(model.loaded).target.args, model.files
    tensors = {}
    for name, weight in head.weights.items():
        scaled = name in LOGIT_GAINS
        tensors[f"mtp.{name}"] = weight * card.confidence_scale if scaled else weight
    if head.draft_vocabulary is not None:
        tensors["draft_vocab"] = mx.array(np.sort(head.draft_vocabulary), mx.int32)
    metadata = {
        "mtplx_head_format": str(HEAD_FORMAT),
        **head.metadata,
        "mtp_norm_encoding": "absolute",
        "trunk_config": json.dumps({key: getattr(args, key) for key in TARGET_KEYS}),
    }
    with replacing(folder / HEAD_FILE) as fresh:
        mx.save_safetensors(str(fresh), tensors, metadata)
    write_atomically(folder / CARD_FILE, str(card))
    table = {
        "format": PACK_FORMAT,
        "trunk": card.trunk,
        "head": HEAD_FILE,
        "quantize": str(files.bits or "none"),
        "mtp_depth_max": head.depth_max,
        "mtp_depth_default": head.depth_default,
        "draft_temperature": card.draft_temperature,
        "sampling": files.sampling,
    }
    write_atomically(folder / PACK_FILE, tomli_w.dumps(table))
