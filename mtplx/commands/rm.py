"""The `mtplx rm` command."""

import sys

import click

from mtplx.commands import output, shared
from mtplx.types import OptionError


def _can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


@click.command()
@click.argument("model", shell_complete=shared.completer("NAME"))
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@shared.json_flag
def rm(model: str, yes: bool, as_json: bool) -> None:
    """Delete a downloaded pack or Hub model from the Hub's cache."""
    from mtplx.models.files.removal import plan_removal

    removal = plan_removal(model.strip())
    freed = output.size_text(removal.freed_bytes)
    click.echo("To delete from the Hub's cache, which other programs may use too:", err=True)
    for repository in removal.repositories:
        click.echo(f"  {repository.name} ({output.size_text(repository.size_bytes)})", err=True)
    for note in removal.notes:
        click.echo(note, err=True)
    if not yes:
        if not _can_ask():
            raise OptionError("Nothing was deleted, since there is no terminal to ask. Add --yes.")
        click.confirm(f"Delete, and free {freed}?", abort=True, err=True)
    for repository in removal.repositories:
        repository.delete()
    if as_json:
        deleted = [repository.name for repository in removal.repositories]
        output.print_json({"deleted": deleted, "freed_bytes": removal.freed_bytes})
    else:
        click.echo(f"Freed {freed}.")
