"""The `mtplx inspect` command."""

from typing import Any

import click

from mtplx.commands import output, shared


@shared.command("model", "head", "quantize", "trust_remote_code")
@shared.model_argument
@shared.json_flag
def inspect(as_json: bool, **given: Any) -> None:
    """Explain a checkpoint and its head, and say what is wrong with them."""
    from mtplx.models import inspection

    load_config = shared.load_config(given, must_fit=False, download=False)
    facts = inspection.inspect(load_config.files, load_config.machine)
    if as_json:
        return output.print_json(facts)
    head = facts.pop("head") or {"kind": "none"}
    problems = facts.pop("problems")
    facts |= {f"head {key}": value for key, value in head.items()}
    for key, value in facts.items():
        if isinstance(value, dict):
            value = [f"{setting} {number}" for setting, number in value.items()]
        if shown := ", ".join(value) if isinstance(value, list) else value:
            click.echo(output.printable(f"{key.replace('_', ' '):20}{shown}"))
    for problem in problems or ["none"]:
        click.echo(output.printable(f"{'problem':20}{problem}"))
