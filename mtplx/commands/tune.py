from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mtplx.commands import output, shared
from mtplx.paths import config_file
from mtplx.settings import parsers as v
from mtplx.types import MAX_DEPTH, OptionError

if TYPE_CHECKING:
    from mtplx.model import Model


@shared.command("load", "experimental", "spec_draft_sampling", "sampling")
@click.option(
    "--depths",
    metavar="1,2,3",
    callback=shared.parsed_by(v.several(v.integer(0))),
    help="Depths to try. Default: all up to the cap.",
)
@click.option(
    "--budget",
    metavar="SECONDS",
    default="120",
    callback=shared.parsed_by(v.number(1, 86400)),
    help="About how long to measure. Default: 120.",
)
@shared.prompts_option
@click.option("--retune", is_flag=True, help="Measure again although a result is stored.")
@click.option("--no-save", is_flag=True, help="Measure, and store nothing.")
@shared.json_flag
@shared.on_rank_zero
def tune(
    depths: tuple[int, ...] | None,
    budget: float,
    prompts: Path | None,
    retune: bool,
    no_save: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Find the fastest draft depth for this machine, and store it."""
    from mtplx.settings.config_file import check_writable, store_profile
    from mtplx.tuning.prompts import TUNING_PROMPTS, read_prompts
    from mtplx.tuning.tuner import Tuner

    texts = read_prompts(prompts) if prompts else TUNING_PROMPTS
    model = shared.load(given, advise=False)
    tried = _depths_to_try(model, depths)
    asks_for_more = retune or no_save or depths or prompts or model.settings.experimental
    if model.profile and model.profile.candidates and not asks_for_more:
        click.echo(f"Tuned on {model.profile.tuned_at}. --retune measures again.", err=True)
        _print({**model.profile.to_dict(), "conclusive": True}, as_json)
        return

    if not no_save:
        check_writable(config_file())
    click.echo(
        f"Tuning {model.name} on {model.load_config.machine} ({model.setup.kernels})", err=True
    )
    with output.progress() as progress:
        tuning = Tuner(model, texts, budget, progress).tune(tried)
    for warning in tuning.report["warnings"]:
        click.echo(f"Warning: {warning}", err=True)
    _print(tuning.report, as_json)  # first, in case storing fails
    # A noisy machine is not a mistake, and the model works untuned, so the exit status stays 0.
    if not tuning.profile:
        if as_json:
            click.echo("The timings were not conclusive, so nothing was stored.", err=True)
        if model.profile:
            click.echo("The profile that was stored earlier stays in use.", err=True)
    elif not no_save:
        store_profile(config_file(), tuning.profile)
        click.echo(f"Stored in {config_file()}", err=True)


def _depths_to_try(model: "Model", asked: Sequence[int] | None) -> Sequence[int]:
    from mtplx.settings.resolve import check_depth

    files, experimental = model.files, model.settings.experimental
    if not files.head_kind:
        raise OptionError(f"There is nothing to tune: {files.no_head()}")
    deepest = max(MAX_DEPTH, files.depth_max) if experimental else files.depth_max
    depths = asked or range(1, 1 + deepest)
    if not any(depths):
        raise OptionError("There is nothing to tune: no depth above 0 is allowed or was asked for.")
    check_depth(max(depths), model.defaults, experimental)
    return depths


def _print(report: dict[str, Any], as_json: bool) -> None:
    from mtplx.tuning import summary
    from mtplx.tuning.results import gain

    if as_json:
        output.print_json({"auto": None, "mlx_lm": None, **report, "gain": gain(report)})
        return
    output.print_table(summary.table(report), summary.COLUMNS)
    click.echo("\n" + "\n".join(summary.sentences(report)))
