"""What commands share: flags generated from the settings schema, and loading the model."""

import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

from mtplx import cluster
from mtplx.paths import PACKS
from mtplx.settings import parsers
from mtplx.types import OptionError

if TYPE_CHECKING:
    from mtplx.load_config import LoadConfig
    from mtplx.model import Model

# The sections of the schema that apply to any command that generates text.
MODEL_SETTINGS = ("load", "drafting", "sampling", "reply")

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
# A path that the shell can complete. Click does not check it, so the command's own error is shown.
PATH = click.Path(path_type=Path, readable=False)
prompts_option = click.option(
    "--prompts", type=PATH, metavar="FILE", help="Your own, as text or JSON Lines."
)


def completer(metavar: str) -> Callable[..., list[CompletionItem]]:
    """A shell completion callback for a flag, based on the metavar that its help shows."""

    def complete(context: click.Context, parameter: object, typed: str) -> list[CompletionItem]:
        words = metavar.split("|") if "|" in metavar else []
        if metavar == "NAME":
            words = sorted(path.parent.name for path in PACKS.glob("*/pack.toml"))
        found = [CompletionItem(w) for w in words if w.startswith(typed) and not w.isupper()]
        if not found and metavar in ("NAME", "FILE"):
            return [CompletionItem(typed, "file")]
        return found

    return complete


class SettingsCommand(click.Command):
    """A command that also has a flag for each of `settings`, which names sections or settings.

    The flags are made on first use, so that `mtplx --help` does not wait for pydantic. Their
    values reach the command unparsed, and are None where the flag was not given. An option that the
    command declares itself takes the place of the flag of that name.
    """

    _params: list[click.Parameter]

    def __init__(self, *arguments: Any, settings: Sequence[str], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._settings = settings

    @property
    def params(self) -> list[click.Parameter]:
        if self._settings:
            own = {parameter.name for parameter in self._params}
            self._params = [
                *self._params,
                *(f for f in _flags(self._settings) if f.name not in own),
            ]
            self._settings = ()
        return self._params

    @params.setter
    def params(self, params: list[click.Parameter]) -> None:
        self._params = params


def command(*settings: str) -> Callable[[Callable[..., None]], SettingsCommand]:
    """Like `click.command`, with flags for these sections of the schema or single settings."""
    return click.command(cls=SettingsCommand, settings=settings)


def _flags(wanted: Sequence[str]) -> Iterator[click.Option]:
    from mtplx.settings.schema import SECTIONS

    for entry in wanted:
        names = list(SECTIONS[entry].model_fields) if entry in SECTIONS else [entry]
        yield from map(_flag, names)


def _flag(name: str) -> click.Option:
    from mtplx.settings.schema import SETTINGS
    from mtplx.settings.sources import flag

    setting = SETTINGS[name]
    words = f"{setting.help} [${setting.variable}]" if setting.variable else setting.help
    if not setting.metavar:
        opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
        return click.Option([f"{flag(name)}/{flag(opposite)}", name], default=None, help=words)
    return click.Option(
        [flag(name), *map(flag, setting.aliases), name],
        metavar=setting.metavar,
        multiple=setting.repeats,
        help=words,
        shell_complete=completer(setting.metavar),
    )


def model_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take its model by position. The name reaches it as the value of `--model`.

    Put this above `on_rank_zero`, so that every rank gets the name.
    """

    @functools.wraps(command)
    def with_model(by_position: str | None, model: str | None, **arguments: Any) -> None:
        if by_position is not None and model is not None:
            _check_same([by_position], [model])
        command(model=model if by_position is None else by_position, **arguments)

    return click.argument(
        "by_position", metavar="[MODEL]", required=False, shell_complete=completer("NAME")
    )(with_model)


def models_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Like `model_argument`, for a command whose `--model` may be repeated."""

    @functools.wraps(command)
    def with_models(by_position: tuple[str, ...], model: tuple[str, ...], **arguments: Any) -> None:
        if by_position and model:
            _check_same(by_position, model)
        command(model=by_position or model, **arguments)

    return click.argument(
        "by_position", metavar="[MODEL]...", nargs=-1, shell_complete=completer("NAME")
    )(with_models)


def _check_same(by_position: Sequence[str], by_flag: Sequence[str]) -> None:
    if by_position != by_flag:
        raise OptionError(
            f"The command names {', '.join(by_position)}, and --model names {', '.join(by_flag)}. "
            "Name the model in one way only."
        )


def parsed_by(parse: parsers.Parser) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A click callback, for options that belong to one command."""
    return lambda context, parameter, value: parsers.parse_one(parameter.opts[0], parse, value)


def load_config(given: Mapping[str, Any], **how: Any) -> "LoadConfig":
    from mtplx.settings.schema import ModelSettings
    from mtplx.settings.sources import from_flags

    settings = from_flags(ModelSettings, given)  # first, so that a mistake does not wait for MLX
    from mtplx.load_config import LoadConfig

    return LoadConfig(settings, **how)


def on_rank_zero(command: Callable[..., None]) -> Callable[..., None]:
    """Run `command` on rank 0 only.

    Under `mlx.launch`, the other ranks load their shards and repeat rank 0's forward passes until
    it ends.
    """

    @functools.wraps(command)
    def lead_or_follow(**arguments: Any) -> None:
        communicator = cluster.join()
        if communicator and communicator.rank:
            from mtplx.cluster.tensor_parallel import follow
            from mtplx.settings.schema import LoadSettings

            given = {name: arguments.get(name) for name in LoadSettings.model_fields}
            return follow(load_config(given, communicator=communicator).load().target, communicator)
        try:
            command(**arguments)
        finally:
            if communicator:
                communicator.close()

    return lead_or_follow


def load(given: Mapping[str, Any], advise: bool = True, **how: Any) -> "Model":
    gc.disable()  # imports and loading make many objects and little garbage
    try:
        config = load_config(given, communicator=cluster.join(), **how)
        from mtplx.model import Model

        # Keep imported modules out of full collections. The model is loaded afterwards, so that it
        # can still be collected.
        gc.freeze()
        model = Model(config)
    finally:
        gc.enable()
    if advise and (advice := model.advice()):
        click.echo(advice, err=True)
    return model
