"""Tool calls for callers that take each one whole, and not as a stream of JSON text."""

import contextlib
import json
from typing import Any


def parsed_arguments(text: str) -> dict[str, Any] | None:
    """None if the text is not a JSON object, as when the call was cut short."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    return None


def broken_call_text(name: str, arguments: str) -> str:
    """A call that was cut short must not be run, so it is shown as this text."""
    return f"\n{name}({arguments}"


def numbered_call_id(number: int) -> str:
    """A random id would change the next prompt. Mistral's template wants nine characters."""
    return f"call{number:05}"
