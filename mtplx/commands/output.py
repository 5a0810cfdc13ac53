"""Tables and JSON on standard output, and progress on standard error."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import click

from mtplx.terminal.text import printable as printable

HEADINGS = {
    "tok_s": "tok/s",
    "tokens_per_forward": "tokens/forward",
    "acceptance_by_depth": "by depth",
    "ttft_s": "first token",
    "wall_s": "wall clock",
    "prefill_s": "prefill",
    "decode_s": "decoding",
    "p_min": "p-min",
    "n_max": "n-max",
    "size_bytes": "size",
}
FORMATS = {
    "tok_s": "{:.1f}",
    "speedup": "{:.2f}x",
    "over_plain": "{:.2f}x",
    "acceptance": "{:.0%}",
    "acceptance_by_depth": "{:.0%}",
    "tokens_per_forward": "{:.2f}",
    "mean_draft_length": "{:.2f}",
    "ttft_s": "{:.3f} s",
    "wall_s": "{:.2f} s",
    "prefill_s": "{:.2f} s",
    "decode_s": "{:.2f} s",
    "wait_ratio": "{:.2f}x",
}


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def size_text(size_bytes: int) -> str:
    """A size in decimal units, such as 2.6 GB."""
    from rich.filesize import decimal

    return decimal(size_bytes)


def cell(row: Mapping[str, Any], column: str) -> str:
    """Format one table cell, with its confidence interval if the row has one."""
    value, form = row.get(column), FORMATS.get(column, "{}")
    is_plain_decoding = row.get("tokens_per_forward") == 1 and not row.get("depth")
    if value is None or (column == "acceptance" and not value and is_plain_decoding):
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if column == "size_bytes":
        return size_text(value)
    if isinstance(value, list):
        return " ".join(map(form.format, value)) or "-"
    low, high = row.get(f"{column}_low"), row.get(f"{column}_high")
    if low is None or low == high:
        return form.format(value)
    return f"{form.format(value)} ({form.format(low).rstrip('x')}-{form.format(high).rstrip('x')})"


def print_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(HEADINGS.get(column, column.replace("_", " ")), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell(row, column))) for column in columns))
    console = Console(width=None if sys.stdout.isatty() else 400)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextlib.contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """Yield a function that reports progress.

    It draws a bar on a terminal, and otherwise prints a line for each stage. No background thread
    redraws the bar, since that would disturb timings.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console, last_stage = Console(stderr=True), ""
    columns = TextColumn("{task.description}", markup=False), BarColumn()
    shown = console.is_terminal
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not shown
    ) as bar:
        task = bar.add_task("", total=None)

        def report(stage: str, share: float | None = None) -> None:
            nonlocal last_stage
            if shown:
                bar.update(
                    task,
                    description=stage,
                    total=None if share is None else 1,
                    completed=share,
                    refresh=True,
                )
            elif stage != last_stage:
                click.echo(stage, err=True)
            last_stage = stage

        yield report
