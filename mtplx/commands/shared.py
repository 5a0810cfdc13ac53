"""The flags that commands share, made from the table of settings."""

import functools
import gc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.shell_completion import CompletionItem

from mtplx import cluster
from mtplx.paths import PACKS
from mtplx.settings import parsers as v
from mtplx.settings import schema as settings

if TYPE_CHECKING:
    from mtplx.model import LoadConfig, Model

Command = TypeVar("Command", bound=Callable[..., Any])

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
# The shell completes it; the command says what is wrong with it.
PATH = click.Path(path_type=Path, readable=False)
prompts_option = click.option(
    "--prompts", type=PATH, metavar="FILE", help="Your own, as text or JSON Lines."
)


def completer(metavar: str) -> Callable[..., list[CompletionItem]]:
    """For the shell, from what the help shows."""

    def complete(context: click.Context, parameter: object, typed: str) -> list[CompletionItem]:
        words = metavar.split("|") if "|" in metavar else []
        if metavar == "NAME":
            words = sorted(path.parent.name for path in PACKS.glob("*/pack.toml"))
        found = [CompletionItem(w) for w in words if w.startswith(typed) and not w.isupper()]
        return found or [CompletionItem(typed, "file")] * (metavar in ("NAME", "FILE"))

    return complete


def flags(*groups: Mapping[str, settings.Setting]) -> Callable[[Command], Command]:
    """Adds the settings as options. They reach the command unparsed, and None where not given."""

    def decorate(command: Command) -> Command:
        for name, setting in reversed([item for group in groups for item in group.items()]):
            flag = settings.flag(name)
            words = setting.help + (f" [${setting.variable}]" if setting.variable else "")
            if setting.metavar:
                names = [flag, *filter(None, [setting.alias]), name]
                option = click.option(
                    *names,
                    metavar=setting.metavar,
                    multiple=setting.repeats,
                    help=words,
                    shell_complete=completer(setting.metavar),
                )
            else:
                option = click.option(f"{flag}/--no-{flag[2:]}", name, default=None, help=words)
            command = option(command)
        return command

    return decorate


def only(*names: str) -> dict[str, settings.Setting]:
    return {name: settings.SETTINGS[name] for name in names}


def parsed_by(parse: v.Parser) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A click callback, for options that belong to one command."""

    return lambda context, parameter, value: settings.parse_one(parameter.opts[0], parse, value)


def load_config(given: Mapping[str, Any], **how: Any) -> "LoadConfig":
    values = settings.parse(given, label=settings.flag)
    from mtplx.model import LoadConfig

    return LoadConfig(values, **how)


def on_rank_zero(command: Callable[..., None]) -> Callable[..., None]:
    """Under `mlx.launch`, the other ranks load their shares and follow until the command ends."""

    @functools.wraps(command)
    def lead_or_follow(**arguments: Any) -> None:
        communicator = cluster.join()
        if communicator and communicator.rank:
            from mtplx.cluster.tensor_parallel import follow

            given = {name: arguments.get(name) for name in settings.LOADING}
            return follow(load_config(given, communicator=communicator).load().target, communicator)
        try:
            command(**arguments)
        finally:
            if communicator:
                communicator.close()

    return lead_or_follow


def load(given: Mapping[str, Any], advise: bool = True) -> "Model":
    gc.disable()  # imports and loading make many objects and little garbage
    try:
        config = load_config(given, communicator=cluster.join())
        from mtplx.model import Model

        gc.freeze()  # or each full collection walks through every library; the model stays outside
        model = Model(config)
    finally:
        gc.enable()
    if advise and (advice := model.advice()):
        click.echo(advice, err=True)
    return model
