from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from mtplx.commands import output, shared
from mtplx.settings import parsers as v


@shared.command(*shared.MODEL_SETTINGS)
@click.option(
    "--harness",
    default="depth-sweep",
    metavar="NAME",
    help="depth-sweep (the default), drafter-sweep, p-min-sweep, length-sweep, "
    "sampling-sweep, context-sweep, concurrency or peers.",
)
@click.option(
    "--depths",
    metavar="1,2,3",
    callback=shared.parsed_by(v.several(v.integer(0, 32))),
    help="Depths to sweep; n-max values in p-min-sweep.",
)
@click.option(
    "--sizes",
    metavar="N,N",
    callback=shared.parsed_by(v.several(v.integer(1))),
    help="Lengths, contexts or streams to sweep.",
)
@shared.prompts_option
@click.option("--repeats", default=1, type=click.IntRange(1), help="Runs of each prompt.")
@click.option("--peer", "peers", multiple=True, metavar="NAME=URL", help="An OpenAI-style server.")
@click.option(
    "--csv", "csv_path", type=shared.PATH, metavar="FILE", help="Also write the rows as CSV."
)
@click.option(
    "--plot", type=shared.PATH, metavar="FILE", help="Also draw them: .png, .svg or .pdf."
)
@shared.json_flag
@shared.on_rank_zero
def bench(
    harness: str,
    depths: tuple[int, ...] | None,
    sizes: tuple[int, ...] | None,
    prompts: Path | None,
    repeats: int,
    peers: tuple[str, ...],
    csv_path: Path | None,
    plot: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure speed and acceptance, with every side taking turns in one run."""
    from mtplx.bench import export
    from mtplx.bench.base import Bench
    from mtplx.bench.harnesses import HARNESSES
    from mtplx.tuning.prompts import read_prompts

    harness = v.parse_one("--harness", v.choice(*HARNESSES), harness)
    export.check_outputs(csv_path, plot)
    own_prompts = read_prompts(prompts) if prompts else ()
    model, chosen = shared.load(given, advise=False), HARNESSES[harness]
    with output.progress() as progress:
        rows = chosen.measure(
            Bench(
                model=model,
                prompts=own_prompts,
                depths=depths or (),
                sizes=sizes or (),
                repeats=repeats,
                peers={peer.partition("=")[0]: peer.split("=", 1)[-1] for peer in peers},
                progress=progress,
            )
        )
    setup = model.setup
    title = f"{model.name}, {setup.quantization}, on {model.load_config.machine} ({setup.kernels})"
    if as_json:
        machine = {
            "chip": setup.chip,
            "memory_gb": setup.memory_gb,
            "kernels": setup.kernels,
            "mlx": setup.mlx,
        }
        sampling = asdict(model.options().sampling)
        output.print_json(
            {
                "harness": harness,
                "machine": machine,
                "model": model.name,
                "quantization": setup.quantization,
                "sampling": sampling,
                "rows": rows,
            }
        )
    else:
        click.echo(f"{title}\n")
        output.print_table(rows, chosen.columns)
    if csv_path:
        export.write_csv(rows, csv_path)
    if plot:
        export.write_plot(rows, chosen, title, plot)
