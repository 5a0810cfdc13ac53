"""The `mtplx report` command."""

from pathlib import Path

import click

from mtplx.commands import output, shared

COLUMNS = ("log", "requests", "tok_s", "speedup", "acceptance", "mean_draft_length", "differs")


@click.command()
@click.argument("logs", nargs=-1, required=True, type=shared.PATH, metavar="LOG...")
@shared.json_flag
def report(logs: tuple[Path, ...], as_json: bool) -> None:
    """Compare configurations from logs of mtplx or llama-server."""
    from mtplx.bench.logs import compare

    rows = compare(logs)
    if as_json:
        output.print_json({"rows": rows})
    else:
        output.print_table(rows, COLUMNS)
