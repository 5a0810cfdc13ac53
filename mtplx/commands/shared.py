"""What commands share: their options, the model by position, and loading the model."""

import functools
import gc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mtplx import cluster
from mtplx.commands import flags
from mtplx.commands.downloads import confirm_downloads
from mtplx.commands.flags import completer as completer
from mtplx.commands.flags import parsed_by as parsed_by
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


class SettingsCommand(flags.WholeFlagsCommand):
    """A command that also has a flag for each of `settings`, which names sections or settings.

    The flags are made on first use, so that `mtplx --help` does not wait for pydantic. Their
    values reach the command unparsed, and are None where the flag was not given. An option that the
    command declares itself takes the place of the flag of that name. The flags of the settings in
    `repeated` may be given several times.
    """

    _params: list[click.Parameter]

    def __init__(
        self, *arguments: Any, settings: Sequence[str], repeated: Sequence[str], **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._settings, self._repeated = settings, repeated

    @property
    def params(self) -> list[click.Parameter]:
        if self._settings:
            own = {parameter.name for parameter in self._params}
            generated = flags.flags_for(self._settings, self._repeated)
            self._params = [*self._params, *(each for each in generated if each.name not in own)]
            self._settings = ()
        return self._params

    @params.setter
    def params(self, params: list[click.Parameter]) -> None:
        self._params = params


def command(
    *settings: str, repeated: Sequence[str] = ()
) -> Callable[[Callable[..., None]], SettingsCommand]:
    """Like `click.command`, with flags for these sections of the schema or single settings."""
    epilog = flags.LLAMA_CPP_HELP if "drafting" in settings else None
    return click.command(cls=SettingsCommand, settings=settings, repeated=repeated, epilog=epilog)


def model_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take its model by position. The name reaches it as the value of `--model`.

    Put this above `on_rank_zero`, so that every rank gets the name.
    """

    @functools.wraps(command)
    def with_model(name: str | None, model: str | None, **arguments: Any) -> None:
        if name is not None and model is not None:
            _check_same([name], [model])
        command(model=model if name is None else name, **arguments)

    return click.argument(
        "name", metavar="[MODEL]", required=False, shell_complete=completer("NAME")
    )(with_model)


def models_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Like `model_argument`, for a command whose `--model` may be repeated."""

    @functools.wraps(command)
    def with_models(names: tuple[str, ...], model: tuple[str, ...], **arguments: Any) -> None:
        if names and model:
            _check_same(names, model)
        command(model=names or model, **arguments)

    return click.argument(
        "names", metavar="[MODEL]...", nargs=-1, shell_complete=completer("NAME")
    )(with_models)


def _check_same(by_position: Sequence[str], by_flag: Sequence[str]) -> None:
    if by_position != by_flag:
        raise OptionError(
            f"The command names {', '.join(by_position)}, and --model names {', '.join(by_flag)}. "
            "Name the model in one way only."
        )


def load_config(given: Mapping[str, Any], **how: Any) -> "LoadConfig":
    from mtplx.settings.schema import ModelSettings
    from mtplx.settings.sources import from_flags

    settings = from_flags(ModelSettings, given)  # first, so that a mistake does not wait for MLX
    confirm_downloads(given, gets_target=how.get("download", True))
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
