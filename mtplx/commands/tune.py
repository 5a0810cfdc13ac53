from pathlib import Path
from typing import Any

import click

from mtplx.commands import output, shared
from mtplx.paths import config_file
from mtplx.settings import parsers as v
from mtplx.types import MAX_DEPTH, OptionError

COLUMNS = ("depth", "p_min", "sampling", "tok_s", "speedup", "acceptance", "tokens_per_forward")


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
    from mtplx.settings.resolve import check_depth
    from mtplx.tuning.prompts import TUNING_PROMPTS, read_prompts
    from mtplx.tuning.tuner import Tuner

    texts = read_prompts(prompts) if prompts else TUNING_PROMPTS
    model = shared.load(given, advise=False)
    files, experimental = model.files, model.settings.experimental
    if not files.head_kind:
        raise OptionError(f"There is nothing to tune: {files.no_head()}")
    tried = depths or range(
        1, 1 + (max(MAX_DEPTH, files.depth_max) if experimental else files.depth_max)
    )
    if not any(tried):
        raise OptionError("There is nothing to tune: no depth above 0 is allowed or was asked for.")
    check_depth(max(tried), model.defaults, experimental)
    asked_for_more = retune or no_save or depths or prompts or experimental
    if (profile := model.profile) and profile.candidates and not asked_for_more:
        click.echo(f"Tuned on {profile.tuned_at}. --retune measures again.", err=True)
        report, tuning = profile.to_dict(), None
    else:
        if not no_save:
            check_writable(config_file())
        click.echo(
            f"Tuning {model.name} on {model.load_config.machine} ({model.setup.kernels})", err=True
        )
        with output.progress() as progress:
            tuning = Tuner(model, texts, budget, progress).tune(tried)
        report = {**tuning.profile.to_dict(), **tuning.report}
        for warning in report["warnings"]:
            click.echo(f"Warning: {warning}", err=True)
    output.print_json(report) if as_json else _print(report)  # first, in case storing fails
    if tuning and not no_save:
        store_profile(config_file(), tuning.profile)
        click.echo(f"Stored in {config_file()}", err=True)


def _print(report: dict[str, Any]) -> None:
    output.print_table(report["candidates"], COLUMNS)
    click.echo()
    for name, speedup in report.get("kernel_speedups", {}).items():
        state = "off" if name in report["slower_kernels"] else "on"
        click.echo(f"Kernel {name}: {speedup:.2f}x a round; {state}")
    if report["draft_vocab"]:
        click.echo(f"Drafts come from the first {report['draft_vocab']} tokens and the context's")
    if gated := report.get("gated"):
        verdict = "auto may draft that far" if report["gated_depth"] else "no gain here"
        speedup = output.cell(gated, "speedup")
        click.echo(f"Up to {gated['depth']} drafts at p-min {gated['p_min']}: {speedup}; {verdict}")
    gains = f"Gain: {output.cell(report, 'speedup')} over plain decoding"
    if over := report.get("over_static"):
        gains += f", {output.cell(over, 'speedup')} over a static depth {report['static']['depth']}"
    click.echo(f"{gains}\nDepth = {report['depth']} (optimal)")
