"""The schema's validators. Each takes a value as it is typed, stored in a file or sent as JSON."""

import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mtplx.files import suggestion
from mtplx.types import NGRAM, Grammar, OptionError

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIASES = 2**16

Parser = Callable[[Any], Any]  # raises ValueError with words that follow the setting's name


def parse_one(label: str, parser: Parser, value: Any) -> Any:
    """Parse a value that is not in the schema. `label` names it in the message."""
    try:
        return None if value is None else parser(value)
    except ValueError as error:
        raise OptionError(f"{label} {error}") from None


def _refuse(wanted: str, value: object, advice: str = "") -> ValueError:
    return ValueError(f"must be {wanted}, not {repr(value)[:80]}.{advice}")


def number(low: float, high: float = math.inf, *, whole: bool = False) -> Parser:
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"

    def parse(value: Any) -> float:
        try:
            # A large seed would lose digits on its way through a float.
            is_integer = whole and str(value).strip().lstrip("-").isdecimal()
            parsed = int(value) if is_integer else float(value)
            in_range = low <= parsed <= high and parsed != math.inf
            if in_range and not isinstance(value, bool):
                if not whole:
                    return parsed
                if parsed == int(parsed):
                    return int(parsed)
        except (TypeError, ValueError, OverflowError):
            pass
        raise _refuse(f"a {'whole ' if whole else ''}number {bounds}", value)

    return parse


def integer(low: int, high: float = math.inf) -> Parser:
    return number(low, high, whole=True)


def choice(*names: str) -> Parser:
    def parse(value: Any) -> str:
        if (name := str(value).strip().lower()) in names:
            return name
        raise _refuse(f"one of {', '.join(names)}", value, suggestion(name[:80], names))

    return parse


def switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word in ("1", "true", "on", "yes", "0", "false", "off", "no"):
        return word in ("1", "true", "on", "yes")
    raise _refuse("true or false", value)


def text(value: Any) -> str:
    if isinstance(value, str | Path) and str(value).strip():
        return str(value).strip()
    raise _refuse("a name or a path", value)


def also(word: str, meaning: Any, otherwise: Parser) -> Parser:
    """A parser that gives one word a meaning of its own."""

    def parse(value: Any) -> Any:
        if str(value).strip().lower() == word:
            return meaning
        try:
            return otherwise(value)
        except ValueError as error:
            raise ValueError(f"{error} It may also be {word}.") from None

    return parse


def several(each: Parser) -> Parser:
    """A list, or text with commas."""

    def parse(value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        parsed = tuple(dict.fromkeys(each(item) for item in items if str(item).strip()))
        if not parsed:
            raise _refuse("one or more values with commas between", value)
        return parsed

    return parse


def names(value: Any) -> tuple[str, ...]:
    """A list of names, or text with commas. It may be empty."""
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in items):
        raise _refuse("a name or a list of names", value)
    stripped = (name.strip() for item in items for name in item.split(","))
    return tuple(name for name in stripped if name)


def host_names(value: Any) -> tuple[str, ...]:
    return tuple(name.lower() for name in names(value))


def origins(value: Any) -> tuple[str, ...]:
    """Origins as browsers send them: in lower case, and without a slash at the end."""
    return tuple(name.lower().rstrip("/") for name in names(value))


def drafter_name(value: Any) -> str:
    """Normalise the spelling only. llama.cpp has several `ngram-*` drafters, and we have one."""
    name = str(value).strip().lower()
    return NGRAM if name.startswith("ngram-") else name


draft_sampling = choice("coupled", "greedy", "probabilistic")


def stop_strings(value: Any) -> tuple[str, ...]:
    stops = value if isinstance(value, list | tuple) else [value]
    sound = all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops)
    if not sound or len(stops) > MAX_STOP_STRINGS:
        raise _refuse(
            f"up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_LENGTH} characters", value
        )
    return tuple(stop for stop in stops if stop)


def logit_bias(value: Any) -> dict[int, float]:
    """A mapping, or TOKEN=BIAS pairs. llama.cpp's TOKEN+BIAS and TOKEN-BIAS are pairs too."""
    entries = value if isinstance(value, Mapping | list | tuple) else str(value).split(",")
    if len(entries) > MAX_LOGIT_BIASES:
        raise ValueError(f"is over the limit of {MAX_LOGIT_BIASES} entries.")
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        items = [re.sub(r"^\s*(\d+)(?=[+-])", r"\1=", item) for item in several(str)(value)]
        pairs = [tuple(item.partition("=")[::2]) for item in items]
    token_id, amount = integer(0), number(-100, 100)
    try:
        return {token_id(token): amount(bias) for token, bias in pairs}
    except ValueError:
        raise _refuse("token ids with biases from -100 to 100 (TOKEN=BIAS)", value) from None


def grammar(value: Any) -> Grammar:
    """This never opens a file. `sources.parse` has read any path that the user gave."""
    if isinstance(value, Grammar):
        return value
    raise _refuse("a grammar, or the path of a file with one", value)


def json_schema(value: Any) -> Grammar:
    if isinstance(value, dict):
        return Grammar("json_schema", json.dumps(value), "The schema")
    return grammar(value)
