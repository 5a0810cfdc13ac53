"""Calibrate and evaluate a head from recipes.train as `mtplx forge` does, and write its pack.

python -m recipes.export --model NAME --prompts prompts.json --head head.safetensors --out PACK
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import mlx.core as mx

import mtplx
from mtplx.forge.answers import DataGenerator
from mtplx.forge.calibration import calibrate_head
from mtplx.forge.origin import NewHead
from mtplx.forge.pack import ModelCard, write_pack
from mtplx.forge.prompts import TokenizedPrompt
from mtplx.forge.start import empty_head
from mtplx.kernels.interface import to_numpy
from mtplx.model import Model
from mtplx.models.weights import Weights
from mtplx.training.examples import Example, tokens_by_count
from mtplx.training.head import TrainableHead
from mtplx.training.teacher import Teacher

DRAFT_VOCABULARY = 8192


class RecipeCard(ModelCard):
    MAKER = "The scripts in `recipes/`"


def head_from(weights: Weights, teacher: Teacher) -> TrainableHead:
    kv_heads = len(weights["layers.0.self_attn.k_proj.weight"]) // len(
        weights["layers.0.self_attn.k_norm.weight"]
    )
    head = empty_head(teacher, kv_heads, mlp_width=len(weights["layers.0.mlp.up_proj.weight"]))
    head.module.load_weights([(name, each.astype(mx.float32)) for name, each in weights.items()])
    return head


def greedy_answers(
    model: Model, layers: tuple[int, ...], prompts: list[list[int]]
) -> list[Example]:
    def prompt(number: int) -> TokenizedPrompt:
        return TokenizedPrompt(prompts[number % len(prompts)], held_out=True)

    generator, answers = DataGenerator(model, layers, prompt, 0, math.inf), list[Example]()
    while len(answers) < len(prompts):
        answers += generator.step()
    generator.finish()
    return answers[: len(prompts)]


def export(name: str, prompts: dict[str, Any], trained: Path, out: Path) -> ModelCard:
    model = mtplx.load(name, quantize="8")
    teacher, origin = Teacher.of(model.loaded), NewHead(model)
    stored: Any = mx.load(str(trained), return_metadata=True)
    weights, summary = stored[0], json.loads(stored[1]["summary"])
    assert tuple(summary["aux_layers"]) == origin.aux_layers
    counts = to_numpy(weights.pop("token_counts"))
    vocabulary = tokens_by_count(counts, prior_weight=10_000)[:DRAFT_VOCABULARY]
    head = head_from(weights, teacher)
    answers = greedy_answers(model, origin.aux_layers, prompts["held_out"])
    calibration = calibrate_head(head, origin, teacher, answers, vocabulary)
    card = RecipeCard(
        trunk=name,
        prompts=f"its own requests, built-in prompts and tasks made from {prompts['sources']}",
        answers=summary["conversations"],
        tokens=summary["tokens"],
        passes=summary["passes"],
        minutes=summary["minutes"],
        machine=summary["machine"],
        **calibration._asdict(),
    )
    out.mkdir(parents=True, exist_ok=True)
    write_pack(out, model, origin.file(head, vocabulary), card)
    return card


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="The target model's Hub id.")
    parser.add_argument("--prompts", type=Path, required=True, help="From recipes.prompts.")
    parser.add_argument("--head", type=Path, required=True, help="From recipes.train.")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    prompts = json.loads(arguments.prompts.read_text())
    print(export(arguments.model, prompts, arguments.head, arguments.out))


if __name__ == "__main__":
    main()
