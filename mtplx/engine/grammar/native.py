"""Calls into llguidance's compiler, which recurses on the native stack."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")

STACK_BYTES = 2**25
MAX_MESSAGE_LENGTH = 500
_stack_size_lock = threading.Lock()


def on_large_stack(function: Callable[[], Result]) -> Result:
    """Call `function` on a thread of its own, so that the caller's stack size does not matter."""
    with ThreadPoolExecutor(1, "mtplx-grammar") as executor:
        with _stack_size_lock:  # the size is a setting of the whole process
            previous = threading.stack_size(STACK_BYTES)
            try:
                future = executor.submit(function)
            finally:
                threading.stack_size(previous)
        return future.result()


def parser_limits() -> Any:
    from llguidance import LLParserLimits

    return LLParserLimits(verbose_errors=False)


class Verdict(NamedTuple):
    error: str
    warnings: list[str]


def validate(translated: str) -> Verdict:
    """Compile a grammar that is in llguidance's form, without a vocabulary."""
    from llguidance import LLMatcher

    failed, messages = on_large_stack(
        lambda: LLMatcher.validate_grammar_with_warnings(translated, limits=parser_limits())
    )
    return Verdict(messages[0].strip(), []) if failed else Verdict("", messages)
