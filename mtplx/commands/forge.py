"""The `mtplx forge` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from mtplx.commands import output, shared
from mtplx.settings import parsers as v


@shared.command("model", "quantize", "memory_budget", "trust_remote_code")
@click.option(
    "--out", required=True, type=shared.PATH, metavar="DIR", help="The new pack's folder."
)
@click.option(
    "--minutes",
    metavar="N",
    default="30",
    callback=shared.parsed_by(v.number(0.01, 10_080)),
    help="Time for the whole job, over all its runs. Default: 30.",
)
@shared.prompts_option
@click.option("--force", is_flag=True, help="Replace a pack that is already there.")
@click.option("--keep-work", is_flag=True, help="Keep the answers and the checkpoint.")
@shared.json_flag
@shared.model_argument
def forge(
    out: Path,
    minutes: float,
    prompts: Path | None,
    force: bool,
    keep_work: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Train an MTP head for a model. Run it again to resume."""
    from mtplx.forge import job
    from mtplx.forge.work import check_destination
    from mtplx.tuning.prompts import read_prompts

    out = out.expanduser()
    check_destination(out, force)
    user_prompts = read_prompts(prompts) if prompts else []
    load_config = shared.load_config(given)
    try:
        with output.progress() as progress:
            card = job.forge(load_config, out, minutes, user_prompts, keep_work, progress)
    except KeyboardInterrupt:
        click.echo("Stopped. Run the same command again to resume.", err=True)
        raise
    if as_json:
        acceptance = {name: each._asdict() for name, each in card.acceptance.items()}
        output.print_json({**asdict(card), "acceptance": acceptance, "pack": str(out)})
    else:
        click.echo(f"{card}\nThe pack is in {out}.")
