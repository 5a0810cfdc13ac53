"""Ask, on a terminal, before a large download that the user has not named."""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from mtplx import cluster
from mtplx.commands.output import size_text
from mtplx.types import OptionError

if TYPE_CHECKING:
    from mtplx.settings.schema import ModelSettings

ASK_FROM_BYTES = 10**9


def terminal_to_ask() -> str | None:
    """The path of the terminal on which a question is seen and can be answered, if there is one.

    Standard input may be a pipe that carries the prompt, so the answer is not read from there.
    """
    if not (sys.stdin and sys.stderr and sys.stderr.isatty()) or cluster.join():
        return None
    if os.path.samestat(os.fstat(sys.stdin.fileno()), os.stat(os.devnull)):
        return None
    with contextlib.suppress(OSError):  # a terminal that does not control us has no foreground
        if os.tcgetpgrp(sys.stderr.fileno()) != os.getpgrp():
            return None
    return os.ttyname(sys.stderr.fileno())


def choice_of(given: Mapping[str, Any]) -> "ModelSettings":
    """Those of a command's flags that decide which files it needs."""
    from mtplx.settings.schema import ModelSettings
    from mtplx.settings.sources import from_flags

    names = ("model", "head", "spec_type", "memory_budget")
    return from_flags(ModelSettings, {name: given.get(name) for name in names})


def confirm_downloads(
    given: Mapping[str, Any], gets_target: bool = True, is_default: bool = True
) -> None:
    """Ask about each large download for the model that these flags choose. A no is an error."""
    if not (terminal := terminal_to_ask()):
        return
    from mtplx.machine import this_machine
    from mtplx.models.choice import choose_model
    from mtplx.models.downloads import unnamed_downloads
    from mtplx.paths import config_file
    from mtplx.settings.config_file import read_config

    machine = this_machine()
    pack, settings = choose_model(choice_of(given), read_config(config_file()), machine, is_default)
    for download in unnamed_downloads(pack, settings, machine, gets_target):
        if download.size_bytes < ASK_FROM_BYTES:
            continue
        size = size_text(download.size_bytes)
        if not _agrees(f"Download {size} for {download.name}, {download.role}?", terminal):
            raise OptionError(
                f"{download.name} was not downloaded. {download.alternative} "
                "`mtplx models` lists the packs with their sizes."
            )


def _agrees(question: str, terminal: str) -> bool:
    """Enter agrees, and the end of the input does not."""
    with open(os.open(terminal, os.O_RDONLY | os.O_NOCTTY), errors="replace") as keyboard:
        while True:
            click.echo(f"{question} [Y/n] ", err=True, nl=False)
            if not (line := keyboard.readline()):
                click.echo(err=True)
                return False
            if (answer := line.strip().lower()) in ("", "y", "yes", "n", "no"):
                return not answer.startswith("n")
