"""The flags that commands share, made from the table of settings."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

from mtplx import settings
from mtplx import values as v

if TYPE_CHECKING:
    from mtplx.model import Model, Plan

Command = TypeVar("Command", bound=Callable[..., Any])

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def flags(*groups: Mapping[str, settings.Setting]) -> Callable[[Command], Command]:
    """Adds the settings as options. They reach the command unparsed, and None where not given."""

    def decorate(command: Command) -> Command:
        for name, setting in reversed([item for group in groups for item in group.items()]):
            flag = settings.flag(name)
            words = setting.help + (f" [${setting.variable}]" if setting.variable else "")
            if setting.metavar:
                names = [flag, *filter(None, [setting.alias]), name]
                option = click.option(
                    *names, metavar=setting.metavar, multiple=setting.repeats, help=words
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


def plan(given: Mapping[str, Any], must_fit: bool = True, download: bool = True) -> "Plan":
    values = settings.parse(given, label=settings.flag)
    from mtplx.model import Plan

    return Plan(values, must_fit, download)


def load(given: Mapping[str, Any], advise: bool = True) -> "Model":
    planned = plan(given)
    from mtplx.model import Model

    model = Model(planned)
    if advise and (advice := model.advice()):
        click.echo(advice, err=True)
    return model
