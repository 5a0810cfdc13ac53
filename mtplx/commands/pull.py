"""The `mtplx pull` command."""

from typing import Any

import click

from mtplx.commands import output, shared


@shared.command("model", "head", "quantize", "trust_remote_code")
@click.argument("name", required=False, shell_complete=shared.completer("NAME"))
@click.option("--force", is_flag=True, help="Download it although it will not fit in memory.")
@shared.json_flag
def pull(name: str | None, force: bool, as_json: bool, **given: Any) -> None:
    """Download a model and its head. Run it again to resume."""
    files = shared.load_config({**given, "model": name or given["model"]}, must_fit=not force).files
    folder = str(files.checkpoint.folder)
    if not files.head_kind:
        click.echo(files.no_head(), err=True)
    result = {"model": files.pack.name, "folder": folder, "head": files.head_kind}
    if as_json:
        output.print_json(result)
    else:
        click.echo(folder)
