"""The options that `run` and `chat` share, and how `run` tells a model from a prompt."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mtplx.commands import shared
from mtplx.files import suggestion
from mtplx.terminal.text import is_interactive
from mtplx.types import OptionError

if TYPE_CHECKING:
    from mtplx.terminal.printer import Printer

log = logging.getLogger(__name__)

Command = Callable[..., None]

_OPTIONS = (
    click.option("--system", metavar="TEXT", help="A system prompt."),
    click.option("--plain", is_flag=True, help="Show Markdown as the model wrote it."),
    click.option("-q", "--quiet", is_flag=True, help="Print no statistics and no notes."),
    click.option("-v", "--verbose", is_flag=True, help="Print full statistics on a terminal too."),
    click.option(
        "--history/--no-history",
        default=True,
        envvar="MTPLX_HISTORY",
        help="Remember what is typed in a chat, for the Up key. [$MTPLX_HISTORY]",
    ),
    click.option(
        "--local", is_flag=True, help="Load the model here, even if a running server has it."
    ),
)


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    system: str | None
    plain: bool
    quiet: bool
    verbose: bool
    history: bool
    local: bool

    def printer(self, hides_text: bool = False) -> "Printer":
        from mtplx.terminal.printer import Printer

        return Printer(
            plain=self.plain, quiet=self.quiet, verbose=self.verbose, hides_text=hides_text
        )


def reply_options(command: Command) -> Command:
    """Add the options above. The command gets them together, as `options`."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        options = ReplyOptions(
            **{each.name: arguments.pop(each.name) for each in fields(ReplyOptions)}
        )
        if options.quiet and options.verbose:
            raise OptionError("--quiet and --verbose are opposites. Keep one.")
        _limit_notes(options)
        command(options=options, **arguments)

    decorated: Command = with_options
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def _limit_notes(options: ReplyOptions) -> None:
    """Warnings and errors are always printed."""
    if options.quiet:
        _show_only_warnings("mtplx")
    elif is_interactive() and not options.verbose:  # notes on prefix cache misses are for logs
        _show_only_warnings("mtplx.engine.caching")


def _show_only_warnings(name: str) -> None:
    """This lasts until the command ends, since its caller may go on in the same process."""
    logger = logging.getLogger(name)
    click.get_current_context().call_on_close(functools.partial(logger.setLevel, logger.level))
    logger.setLevel(logging.WARNING)


def model_and_prompt_arguments(command: Command) -> Command:
    """Take [MODEL] [PROMPT] by position. Put this above `on_rank_zero`.

    The command also gets `names_model`, which says whether the first word was the model.
    """

    @functools.wraps(command)
    def with_both(prompt: tuple[str, ...], model: str | None, **arguments: Any) -> None:
        names_model = _starts_with_model(prompt, model)
        if names_model:
            model, prompt = prompt[0], prompt[1:]
        text = " ".join(prompt) if prompt else None
        command(prompt=text, model=model, names_model=names_model, **arguments)

    return click.argument(
        "prompt", metavar="[MODEL] [PROMPT]", nargs=-1, shell_complete=shared.completer("NAME")
    )(with_both)


def _starts_with_model(words: Sequence[str], model_flag: str | None) -> bool:
    if len(words) < 2:
        return bool(words) and model_flag is None and _is_lone_model(words[0])
    if model_flag is not None:
        raise OptionError(
            "With --model, the one argument is the prompt. Put a prompt of several words in quotes."
        )
    from mtplx.models.files.packs import is_hub_id

    first = words[0]
    is_name = is_hub_id(first) and first.split() == [first]
    if is_name or _is_known_model(first):
        return True
    advice = suggestion(first, _pack_names()) or " Put a prompt of several words in quotes."
    raise OptionError(
        f"Unknown model {first!r}: the first of several arguments is the model.{advice}"
    )


def _is_lone_model(word: str) -> bool:
    """A word that is nearly a pack's name is a prompt, which the user may not have meant."""
    if _is_known_model(word):
        return True
    if word.split() == [word] and (advice := suggestion(word, _pack_names())):
        log.info("%s is not a model's name, so it is the prompt.%s", word, advice)
    return False


def _pack_names() -> list[str]:
    from mtplx.models.files.packs import all_packs

    return [name for pack in all_packs() for name in pack.names]


def _is_known_model(word: str) -> bool:
    """Whether `word` is exactly a pack's name, a model's folder or an installed model's Hub id."""
    from mtplx.models.files.packs import is_hub_id

    if _is_model_folder(os.path.expanduser(word)):
        return True
    if word.split() != [word]:
        return False
    if word.lower() in _pack_names():
        return True
    if not is_hub_id(word) or os.path.exists(word):
        return False
    from mtplx.models.files.hub import find_local

    try:
        return find_local(word) is not None
    except OSError:  # such as a name that is too long for a file
        return False


def _is_model_folder(path: str) -> bool:
    """Many folders have a config.json, so that alone does not count."""
    if not os.path.isdir(path):
        return False
    folder = Path(path)
    return (folder / "pack.toml").exists() or any(folder.glob("*.safetensors"))
