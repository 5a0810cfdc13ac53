"""The `mtplx run` command."""

import sys
from typing import Any

import click

from mtplx import cluster
from mtplx.commands import shared
from mtplx.commands.output import print_json
from mtplx.commands.replies import local_flag, open_source, print_reply
from mtplx.files import read_stream
from mtplx.types import OptionError


@shared.command(*shared.MODEL_SETTINGS)
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Skip the chat template.")
@local_flag
@shared.json_flag
@shared.on_rank_zero
def run(prompt: str | None, raw: bool, local: bool, as_json: bool, **given: Any) -> None:
    """Stream one answer to PROMPT, or to standard input."""
    if prompt is None:
        if cluster.join():  # mlx.launch never closes standard input
            raise OptionError("With several ranks, give the prompt as an argument.")
        if sys.stdin.isatty():
            click.echo("Type a prompt, then Ctrl-D.", err=True)
        prompt = read_stream(sys.stdin.buffer, "Standard input")
        prompt = prompt if raw else prompt.strip()
    if not (prompt if raw else prompt.strip()):
        raise OptionError("The prompt is empty. Give it as an argument or on standard input.")
    source = open_source(given, local, is_conversation=False)
    result = print_reply(source, prompt, raw, show=not as_json)
    if as_json:
        reply: dict[str, Any] = {
            "text": result.text,
            "tokens": result.tokens,
            "finish_reason": result.finish_reason,
            "stats": result.stats.to_dict(),
        }
        if result.logprobs:
            reply["logprobs"] = [entry._asdict() for entry in result.logprobs]
        print_json(reply)
