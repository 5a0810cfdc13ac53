"""The `mtplx pull` command."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

import click

from mtplx.commands import output, shared


@contextlib.contextmanager
def _stopping_at_once() -> Iterator[None]:
    """On SIGINT or SIGTERM, delete the unfinished files and end.

    Left alone, the Hub's client finishes its files after SIGINT, and leaves them after SIGTERM.
    """
    from mtplx.models.files import hub

    def stop(number: int, frame: object) -> None:
        hub.delete_own_partial_files()
        click.echo(f"\nStopped. Finished files are kept. {hub.RESUME_ADVICE}", err=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with contextlib.ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, stop))
        yield


@shared.command("model", "head", "quantize", "memory_budget", "trust_remote_code")
@shared.model_argument
@click.option("--force", is_flag=True, help="Download it although it will not fit in memory.")
@shared.json_flag
def pull(force: bool, as_json: bool, **given: Any) -> None:
    """Download a model and its head. Run it again to get the files that are missing."""
    with _stopping_at_once():
        files = shared.load_config(given, must_fit=not force).files
    folder = str(files.checkpoint.folder)
    if not files.head_kind:
        click.echo(files.no_head(), err=True)
    result = {"model": files.pack.name, "folder": folder, "head": files.head_kind}
    if as_json:
        output.print_json(result)
    else:
        click.echo(folder)
