"""Read settings from flags, variables, requests and Python arguments into the schema."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from mtplx.files import read_text, suggestion
from mtplx.settings.schema import ALIASES, SETTINGS, BaseSettings, GenerationSettings
from mtplx.types import Grammar, OptionError

log = logging.getLogger(__name__)

Shape = TypeVar("Shape", bound=BaseSettings)
Label = Callable[[str], str]  # from a setting's name to how the user spelt it


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def first_fault(error: ValidationError) -> tuple[str, str]:
    """The first field that failed, and the words that follow its name in a message."""
    fault = error.errors(include_url=False, include_input=False)[0]
    name = str(fault["loc"][0])
    if fault["type"] == "value_error":
        return name, str(fault["ctx"]["error"])
    return name, f"is not valid: {fault['msg']}."


def parse(
    shape: type[Shape], given: Mapping[str, Any], label: Label = str, folder: Path = Path()
) -> Shape:
    """Check the user's own settings, and read the files that they name, relative to `folder`."""
    values, labels = _by_name(shape, given, label)
    for name, value in values.items():
        kind = SETTINGS[name].file
        if kind and isinstance(value, str | Path) and str(value).strip():
            values[name] = _read_grammar(kind, value, labels[name], folder)
    return _validate(shape, values, labels)


def _read_grammar(
    kind: Literal["gbnf", "json_schema"], value: str | Path, label: str, folder: Path
) -> Grammar:
    """`value` is a path or the text itself. A mistyped path does not look like such a text."""
    text = str(value).strip()
    path = folder / os.path.expanduser(text)
    if kind == "gbnf":
        looks_inline = "::=" in text
    else:
        looks_inline = text.startswith("{") and not text.lower().endswith(".json")
    if looks_inline and isinstance(value, str) and not os.path.exists(path):
        return Grammar(kind, value, label)
    return Grammar(kind, read_text(path), str(path))


def from_request(given: Mapping[str, Any], label: Label = str) -> GenerationSettings:
    """Check a client's settings. No file is read, and load and server settings are refused."""
    return _validate(GenerationSettings, *_by_name(GenerationSettings, given, label))


def from_flags(shape: type[Shape], arguments: Mapping[str, Any]) -> Shape:
    """Check those of a command's arguments that are settings of `shape`."""
    given = {name: arguments.get(name) for name in shape.model_fields}
    if spec_types := given.get("spec_type"):
        given["spec_type"] = _added_up(spec_types)
    return parse(shape, given, flag)


def _added_up(spec_types: Iterable[str]) -> str:
    """Each --spec-type adds to those before it, as in llama.cpp. `none` alone drops them."""
    kept: list[str] = []
    for names in spec_types:
        kept = [names] if names.strip().lower() == "none" else [*kept, names]
    return ",".join(kept)


def from_variables(shape: type[Shape]) -> Shape:
    """A blank variable counts as unset."""
    given = {}
    for name in shape.model_fields:
        variable = SETTINGS[name].variable
        value = os.environ.get(variable, "") if variable else ""
        # A key of only spaces is a mistake to report, since ignoring it leaves the server open.
        if value.strip() or (value and name == "api_key"):
            given[name] = value.strip()
    return parse(shape, given, lambda name: str(SETTINGS[name].variable))


def _by_name(
    shape: type[BaseSettings], given: Mapping[str, Any], label: Label
) -> tuple[dict[str, Any], dict[str, str]]:
    """Values and their labels, with aliases replaced by names and unset values left out."""
    known = shape.model_fields
    values: dict[str, Any] = {}
    labels: dict[str, str] = {}
    for key, value in given.items():
        name = ALIASES.get(key, key)
        if name not in known:
            raise OptionError(f"{label(key)} is not a setting here.{suggestion(key, known)}")
        if value is None or value == ():  # click gives () for a repeatable flag that is absent
            continue
        if name in values:
            raise OptionError(f"{label(key)} and {labels[name]} are the same setting. Keep one.")
        values[name], labels[name] = value, label(key)
    return values, labels


def _validate(shape: type[Shape], values: dict[str, Any], labels: dict[str, str]) -> Shape:
    try:
        settings = shape.model_validate(values)
    except ValidationError as error:
        name, fault = first_fault(error)
        raise OptionError(f"{labels[name]} {fault}") from None
    for name, value in settings.given().items():
        ceiling = SETTINGS[name].ceiling
        if ceiling is not None and value > ceiling:
            note_lowered(labels[name], ceiling)
            settings = settings.model_copy(update={name: ceiling})
    settings._labels = labels
    return settings


@functools.lru_cache  # once each, since a command reads its sources several times
def note_lowered(label: str, ceiling: int) -> None:
    log.warning("%s is over the limit of %d, so %d is used.", label, ceiling, ceiling)
