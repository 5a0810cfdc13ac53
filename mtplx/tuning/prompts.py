"""What the tuner writes about, and users' prompt files. Benchmarks have prompts of their own."""

import json
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from mtplx.files import read_text
from mtplx.types import Message, OptionError

MAX_PROMPT_FILE_BYTES = 16 * 2**20


class Prompt(NamedTuple):
    kind: str
    content: str | list[Message]


def interleave(**by_kind: list[str]) -> list[Prompt]:
    """One of each kind in turn, so that a run that is cut short is still an even mix."""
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
    """One prompt a line; or JSON Lines, each a string, a conversation, or an object with either."""
    if path.is_file() and path.stat().st_size > MAX_PROMPT_FILE_BYTES:
        raise OptionError(f"{path} is over the limit of {MAX_PROMPT_FILE_BYTES >> 20} MiB.")
    lines = [(n, line.strip()) for n, line in enumerate(read_text(path).split("\n"), start=1)]
    lines = [(n, line) for n, line in lines if line]
    if not lines:
        raise OptionError(f"{path} has no prompts. Write one on each line.")
    structured = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    if not (structured or lines[0][1].replace(" ", "").startswith(('{"', '[{"'))):
        return [Prompt("own", line) for _, line in lines]
    return [_from_json(line, f"{path}, line {number}") for number, line in lines]


def _from_json(line: str, where: str) -> Prompt:
    try:
        entry: Any = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{where} is not one JSON value: {error}.") from None
    kind = "own"
    if isinstance(entry, dict):
        named = {key.strip().lower(): value for key, value in entry.items()}
        kind = str(named.get("kind", kind))
        entry = named.get("messages") or named.get("prompt") or named.get("text")
    if isinstance(entry, str) and entry.strip():
        return Prompt(kind, entry.strip())
    if (
        entry
        and isinstance(entry, list)
        and all(isinstance(m, dict) and "role" in m for m in entry)
    ):
        entry = [{**message, "role": str(message["role"]).strip().lower()} for message in entry]
        answered = len(entry) > 1 and entry[-1]["role"] == "assistant"
        return Prompt(kind, entry[:-1] if answered else entry)
    raise OptionError(f'{where} needs a "prompt" string or a "messages" list.')
