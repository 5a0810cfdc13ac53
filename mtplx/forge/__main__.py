"""python -m mtplx.forge --model M --work DIR --out mtp.safetensors; run it again to resume."""

import json
import logging
from pathlib import Path
from typing import Any

import click
import mlx.core as mx
import numpy as np

from mtplx.engine.engine import Engine
from mtplx.forge.data import read_examples, write_examples
from mtplx.kernels import select_backend
from mtplx.machine import this_machine
from mtplx.models import loader
from mtplx.models.checkpoint import HEAD_FORMAT
from mtplx.models.families.llama import Llama, head_args
from mtplx.models.head import TRUNK_KEYS
from mtplx.models.packs import find_pack
from mtplx.types import MtplxError

DRAFT_VOCABULARY = 8192


def save_head(weights: dict[str, Any], vocabulary: Any, args: Any, path: Path) -> None:
    """Qwen's tensor names, with matrices in int8 and gains stored whole."""
    tensors = {"draft_vocab": mx.array(np.sort(vocabulary), mx.int32)}
    for name, value in weights.items():
        weight, module = mx.array(value).astype(mx.float16), f"mtp.{name.removesuffix('.weight')}"
        parts = mx.quantize(weight, group_size=64, bits=8) if weight.ndim == 2 else [weight]
        for suffix, part in zip(("weight", "scales", "biases"), parts, strict=False):
            tensors[f"{module}.{suffix}"] = part
    metadata = {
        "mtplx_head_format": str(HEAD_FORMAT),
        "mtp_norm_encoding": "absolute",
        "trunk_config": json.dumps({key: getattr(args, key) for key in TRUNK_KEYS}),
    }
    mx.save_safetensors(str(path), tensors, metadata)


def forge(
    model: str, work: Path, out: Path, answers: int, minutes: float, seed: int, start: Path | None
) -> None:
    try:
        from mtplx.forge.network import Shape
        from mtplx.forge.train import Trainer, tokens_by_frequency
    except ModuleNotFoundError as error:
        raise MtplxError("Training needs torch: pip install '.[forge]' in the checkout.") from error
    if out.exists() or out.suffix != ".safetensors" or not out.parent.is_dir():
        raise MtplxError(f"--out must be a new .safetensors file in an existing folder, not {out}.")
    located = loader.locate(find_pack(model), this_machine())
    if not Llama.covers(located.checkpoint.config):
        raise MtplxError(f"Heads can be trained for {', '.join(Llama.model_types)} models only.")
    loaded = loader.load(located, select_backend())
    write_examples(Engine(loaded, located.context_window), work / "data", answers, seed)
    target, examples = loaded.target, read_examples(work / "data")
    args = head_args(target.model.args)
    shape = Shape(
        *(args.hidden_size, args.intermediate_size, args.num_attention_heads),
        *(args.num_key_value_heads, args.head_dim, args.rope_theta, args.rms_norm_eps),
    )
    embedding = target.embed(mx.arange(loaded.vocabulary_size))
    output = target.logits(mx.eye(args.hidden_size, dtype=embedding.dtype)).T
    matrices = [np.array(m.astype(mx.float32), order="C") for m in (embedding, output)]
    trainer = Trainer(shape, examples, *matrices)
    if start:
        trainer.start_from(start)
    trainer.train(minutes * 60, work / "checkpoint.pt")
    frequent = tokens_by_frequency(examples, loaded.vocabulary_size)[:DRAFT_VOCABULARY]
    save_head(trainer.weights(), frequent, target.model.args, out)


@click.command()
@click.option("--model", required=True, help="Hub id or folder of the trunk.")
@click.option("--work", required=True, type=Path, help="Folder for data and checkpoints.")
@click.option("--out", required=True, type=Path, help="The head's .safetensors file.")
@click.option("--answers", default=3000, type=click.IntRange(1), help="How many to learn from.")
@click.option("--minutes", default=40.0, type=click.FloatRange(0, min_open=True), help="To train.")
@click.option("--seed", default=0, type=click.IntRange(0, 999), help="Chooses the prompts.")
@click.option(
    "--start", type=click.Path(exists=True, path_type=Path), help="An earlier checkpoint.pt."
)
def main(**arguments: Any) -> None:
    """Train an MTP head on a model's own answers."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("mtplx").setLevel(logging.INFO)
    try:
        forge(**arguments)
    except MtplxError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
