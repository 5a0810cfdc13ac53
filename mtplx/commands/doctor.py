import sys
from pathlib import Path
from typing import Any

import click

from mtplx.commands import output, shared
from mtplx.types import ConfigError, ModelError


@shared.command("load", "depth", "experimental")
@click.option("--kernels", is_flag=True, help="Also check each kernel, and bit-identity.")
@shared.json_flag
@shared.model_argument
@shared.on_rank_zero
def doctor(kernels: bool, as_json: bool, **given: Any) -> None:
    """Check that speculation is healthy here, and say why if it is not."""
    from mtplx.tuning.doctor import Check, examine, examine_kernels

    try:
        model = shared.load(given, advise=False)
        checks = examine(model) + (examine_kernels(model) if kernels else [])
    except (ConfigError, ModelError) as error:
        checks = [Check("load", False, str(error))]
    # The report is meant for pasting in public.
    home = f"{Path.home()}/"
    rows = [check._replace(detail=check.detail.replace(home, "~/"))._asdict() for check in checks]
    healthy = all(check.ok for check in checks)
    if as_json:
        output.print_json({"healthy": healthy, "checks": rows})
    else:
        output.print_table(rows, ("name", "ok", "detail"))
        click.echo("\nSpeculation is healthy." if healthy else "\nSpeculation is not healthy.")
    sys.exit(0 if healthy else 1)
