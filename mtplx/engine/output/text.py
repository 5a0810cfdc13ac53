"""Tokens to text that is safe to send: whole characters, and nothing of a stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from mtplx.models.tokenizer import Tokenizer
from mtplx.types import LineLimits

REPLACEMENT = "\ufffd"  # what a decoder gives for bytes that are not a whole character
MAX_CHARACTER_TOKENS = 4  # a character has at most this many bytes
MAX_CONTEXT_DISTANCE = 64  # tokens from the prompt's end


def partial_match(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that one of the markers begins with."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


def _context(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """The last few tokens of the prompt that end on a whole character other than U+FFFD.

    A decoder may strip the space before its first token, so it must start before the reply. Text
    that ends in U+FFFD counts as unfinished, and the stream would emit it with the reply.
    """
    tail = list(prompt[-MAX_CONTEXT_DISTANCE:])
    for stop in range(len(tail), 0, -1):
        for start in range(max(0, stop - MAX_CHARACTER_TOKENS), stop):
            if not tokenizer.decode(tail[start:stop]).endswith(REPLACEMENT):
                return tail[start:stop]
    return []


class Detokenizer:
    """Decodes a reply token by token, in the context of the prompt's end."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stream = DecodeStream(ids=_context(tokenizer, prompt), skip_special_tokens=False)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # the library raises bare Exception
            # A byte-fallback decoder spoils a whole run of bytes if one is invalid, and so changes
            # text that has been sent. Start again from the tokens that have not been.
            self._stream = DecodeStream(skip_special_tokens=False)
            text = self._stream.step(self._tokenizer.backend, self._held)
        if text is not None:
            self._held = []
        return text or ""

    def flush(self) -> str:
        """The text that is still held back at the end, less a character that was cut short."""
        return self._tokenizer.decode(self._held).rstrip(REPLACEMENT)


class StopStrings:
    """Holds back text that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.matched: str | None = None

    def add(self, text: str) -> str:
        text = self._held + text
        found = [(text.find(stop), stop) for stop in self._stops if stop in text]
        if found:
            start, self.matched = min(found, key=lambda match: match[0] + len(match[1]))
            self._held = ""
            return text[:start]
        safe = len(text) - partial_match(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class LineCutter:
    """Ends a reply at the first line that its `LineLimits` do not allow."""

    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._indent: int | None = None  # so far, while a line after the first has no other text
        self.has_cut = False

    def add(self, text: str, seconds: float) -> str:
        """The part of `text` to keep. `seconds` have passed since the reply's first token."""
        if not (self._limits.min_indent or self._limits.max_seconds):
            return text
        for position, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._limits.min_indent:
                self.has_cut = True
                return text[:position]
            elif character == "\n" and 0 < self._limits.max_seconds < seconds:
                self.has_cut = True
                return text[: position + 1]
            else:
                self._indent = 0 if character == "\n" else None
        return text
