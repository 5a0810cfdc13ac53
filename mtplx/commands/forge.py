"""The `mtplx forge` command."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from mtplx.commands import output, shared
from mtplx.machine import keep_freed_memory
from mtplx.settings import parsers as v
from mtplx.types import OptionError

DEFAULT_MINUTES, DEFAULT_EPOCHS = 30, 3


@shared.command("model", "head", "quantize", "memory_budget", "trust_remote_code")
@click.option(
    "--out", required=True, type=shared.PATH, metavar="DIR", help="The new pack's folder."
)
@click.option(
    "--minutes",
    metavar="N",
    callback=shared.parsed_by(v.number(0.01, 10_080)),
    help=f"Time for the whole job, over all its runs. Default: {DEFAULT_MINUTES}.",
)
@click.option(
    "--tokens",
    metavar="N",
    callback=shared.parsed_by(v.integer(1, 10**10)),
    help="Answer tokens to train on, in place of --minutes.",
)
@click.option("--train-now", is_flag=True, help="Generate no more, and train on what is stored.")
@click.option(
    "--epochs",
    metavar="N",
    callback=shared.parsed_by(v.number(0.01, 1000)),
    help=f"Epochs of training, with --tokens or --train-now. Default: {DEFAULT_EPOCHS}.",
)
@click.option(
    "--source",
    "folders",
    multiple=True,
    type=shared.PATH,
    metavar="DIR",
    help="A folder of text or code to make tasks from. Repeatable.",
)
@shared.prompts_option
@click.option("--force", is_flag=True, help="Replace a pack that is already there.")
@click.option("--keep-work", is_flag=True, help="Keep the answers and the checkpoint.")
@shared.json_flag
@shared.model_argument
def forge(
    out: Path,
    minutes: float | None,
    tokens: int | None,
    train_now: bool,
    epochs: float | None,
    folders: tuple[Path, ...],
    prompts: Path | None,
    force: bool,
    keep_work: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Train a new MTP head, or a model's own head further. Run it again to resume."""
    from mtplx.forge import job
    from mtplx.forge.sources import check_folders
    from mtplx.forge.work import TokenBudget, check_destination
    from mtplx.tuning.prompts import read_prompts

    counts_tokens = bool(tokens or train_now)
    if minutes and counts_tokens:
        raise OptionError("--minutes cannot be combined with --tokens or --train-now.")
    if epochs and not counts_tokens:
        raise OptionError("--epochs needs --tokens or --train-now.")
    if prompts and folders:
        raise OptionError("Give either --prompts or --source, not both.")
    budget: float | TokenBudget = minutes or DEFAULT_MINUTES
    if counts_tokens:
        budget = TokenBudget(tokens or math.inf, epochs or DEFAULT_EPOCHS, generates=not train_now)
    sources = check_folders(folders)
    out = out.expanduser()
    check_destination(out, force)
    user_prompts = read_prompts(prompts) if prompts else []
    load_config = shared.load_config(given, uses_tuned_drafter=False)
    keep_freed_memory()
    try:
        with output.progress() as progress:
            card = job.forge(load_config, out, budget, user_prompts, keep_work, progress, sources)
    except KeyboardInterrupt:
        click.echo("Stopped. Run the same command again to resume.", err=True)
        raise
    if as_json:
        acceptance = {name: each._asdict() for name, each in card.acceptance.items()}
        output.print_json({**asdict(card), "acceptance": acceptance, "pack": str(out)})
    else:
        click.echo(f"{card}\nThe pack is in {out}.")
