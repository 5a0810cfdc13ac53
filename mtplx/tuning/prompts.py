"""What the tuner writes about, and users' prompt files. Benchmarks have prompts of their own."""

import contextlib
import json
import re
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from mtplx.files import normalise_keys, read_text, suggestion
from mtplx.settings.parsers import choice
from mtplx.types import Message, OptionError

ROLE = choice("system", "developer", "user", "assistant", "tool")
KEYS = ("messages", "prompt", "text")  # of a prompt in JSON


class Prompt(NamedTuple):
    kind: str
    content: str | list[Message]


def interleave(**by_kind: list[str]) -> list[Prompt]:
    """The kinds alternate, so that a run that is cut short still has an even mix."""
    columns = [[Prompt(kind, text) for text in texts] for kind, texts in by_kind.items()]
    return [prompt for row in zip_longest(*columns) for prompt in row if prompt]


TUNING_PROMPTS = interleave(
    code=[
        "Write a Python function that groups a list of file names by their extension.",
        "Write a JavaScript function that debounces another function, and show how to use it.",
        "Write a Python class for a stopwatch with start, stop and lap methods.",
        "Write a Python script that reads a log file and counts the lines for each error code.",
    ],
    prose=[
        "Why do leaves change colour in autumn?",
        "Write a welcoming note for guests who are staying in a seaside cottage.",
        "Describe how cheese is made, from the milk to the shop.",
        "What should someone think about before adopting a rabbit?",
    ],
    edit=[
        "Rename the variable `t` to `total` in this code:\n\n```python\ndef cost(items, tax):\n"
        "    t = 0\n    for item in items:\n        t += item.price * item.count\n"
        "    if t > 100:\n        t -= 10\n    return round(t * (1 + tax), 2)\n```",
        "Fix the spelling in this text: The commitee met on Wendesday to discus the new "
        "libary. Members agreed that the bilding needs a larger reading room, and that the "
        "work shoud begin in the spring, once the acounts have been aproved.",
    ],
)


def read_prompts(path: Path) -> list[Prompt]:
    """One prompt a line; or JSON Lines, each a string, a conversation, or an object with either;
    or one JSON list of those."""
    text = read_text(path)
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines:
        raise OptionError(f"{path} has no prompts. Write one on each line.")
    structured = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    if not (structured or re.match(r'\s*(\{\s*"|\[\s*\{\s*")', text)):
        return [Prompt("own", line) for _, line in lines]
    with contextlib.suppress(ValueError, RecursionError):
        whole = json.loads(text)
        entries = whole if isinstance(whole, list) and not _is_conversation(whole) else [whole]
        return [_prompt(e, f"{path}, entry {n}") for n, e in enumerate(entries or [0], start=1)]
    return [_from_json(line, f"{path}, line {number}") for number, line in lines]


def _from_json(line: str, where: str) -> Prompt:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{where} is not one JSON value: {error}.") from None
    return _prompt(entry, where)


def _is_conversation(entry: Any) -> bool:
    messages = entry if isinstance(entry, list) and entry else [None]
    return all(isinstance(m, dict) and "role" in map(str.lower, m) for m in messages)


def _prompt(entry: Any, where: str) -> Prompt:
    kind, advice = "own", ""
    if isinstance(entry, dict):
        named = normalise_keys(entry, where)
        kind = str(named.get("kind", kind))
        advice = next(filter(None, (suggestion(k, KEYS) for k in named if k not in KEYS)), "")
        entry = next(filter(None, map(named.get, KEYS)), None)
    if isinstance(entry, str) and entry.strip():
        return Prompt(kind, entry.strip())
    if not _is_conversation(entry):
        raise OptionError(f'{where} needs a "prompt" string or a "messages" list.{advice}')
    messages = [normalise_keys(message, where) for message in entry]
    for number, message in enumerate(messages, start=1):
        try:
            message["role"] = ROLE(message["role"])
        except ValueError as error:
            raise OptionError(f"{where}: the role of message {number} {error}") from None
        if not isinstance(message.get("content"), str) and "tool_calls" not in message:
            raise OptionError(f'{where}: message {number} needs a "content" string.')
    answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
    return Prompt(kind, messages[:-1] if answered else messages)
