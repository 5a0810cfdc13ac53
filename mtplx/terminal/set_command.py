"""The chat's /set command, which shows and changes sampling and speculation."""

import re

from mtplx.settings import sources
from mtplx.settings.precedence import merge
from mtplx.settings.schema import ALIASES, SETTINGS, GenerationSettings
from mtplx.terminal.session import Session
from mtplx.terminal.text import note
from mtplx.types import OptionError, Options

DEFAULT = "default"
# "parameter" is Ollama's spelling. The name may be written as its flag is.
_ARGUMENT = re.compile(r"(?:parameter\s+)?-*([^\s=]*)\s*=?\s*(.*)", re.DOTALL | re.IGNORECASE)


def setting_names() -> dict[str, str]:
    return {name: SETTINGS[name].help for name in GenerationSettings.model_fields}


def values_of(name: str) -> list[str]:
    """The values to offer for completion."""
    if name not in GenerationSettings.model_fields:
        return []
    metavar = SETTINGS[name].metavar or "on|off"
    return [*(word for word in metavar.split("|") if not word.isupper()), DEFAULT]


def set_setting(session: Session, argument: str) -> None:
    if not argument:
        _show_settings(session)
        return
    parts = _ARGUMENT.fullmatch(argument)
    assert parts
    name, value = parts[1].lower().replace("-", "_"), parts[2]
    name = ALIASES.get(name, name)
    sources.parse(GenerationSettings, {name: None})  # refuses a name that is not a setting
    if not value:
        setting = SETTINGS[name]
        raise OptionError(
            f"Give a value: /set {name} {setting.metavar or 'on|off'}. {setting.help}"
        )
    conversation = session.conversation
    changes = {key: old for key, old in conversation.changes.items() if key != name}
    if value.lower() != DEFAULT:
        changes[name] = sources.parse(GenerationSettings, {name: value})
    session.source.check(list(changes.values()))
    conversation.changes = changes
    note(f"{name} is now {value if name in changes else 'as it was at the start'}.")


def _show_settings(session: Session) -> None:
    changes = list(session.conversation.changes.values())
    values = _main_values(session.source.check(changes).options)
    for name, value in merge(GenerationSettings, *changes).given().items():
        values.setdefault(name, getattr(value, "origin", value))  # a grammar is shown by its file
    for name, value in values.items():
        note(f"  {name:20}{value}")
    note(
        "/set NAME VALUE changes a setting, and /set NAME default undoes that. Tab lists them all."
    )


def _main_values(options: Options) -> dict[str, object]:
    sampling, speculation = options.sampling, options.speculation
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "seed": "random" if sampling.seed is None else sampling.seed,
        "max_tokens": options.max_tokens or "no limit",
        "generation_mode": speculation.mode,
        "spec_type": ",".join(speculation.sources) or "none",
        "depth": speculation.depth,
    }
