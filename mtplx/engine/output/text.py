"""Tokens to text that is safe to send: whole characters, and nothing of a stop string."""

from collections.abc import Callable, Sequence

# No character takes more tokens than this, so a longer run of U+FFFD is what the model wrote.
MAX_PENDING_TOKENS = 8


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


class Detokenizer:
    """Decodes each token after the one before it, since a decoder may strip a leading space."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int]) -> None:
        self._decode = decode
        whole = not decode(before).endswith("\ufffd")
        self._window = list(before) if whole else []
        self._sent_tokens, self._sent_length = len(self._window), len(decode(self._window))

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        if text.endswith("\ufffd") and len(self._window) - self._sent_tokens < MAX_PENDING_TOKENS:
            return ""
        fresh = text[self._sent_length :]
        self._window = self._window[self._sent_tokens :]
        self._sent_tokens, self._sent_length = len(self._window), len(self._decode(self._window))
        return fresh

    def flush(self) -> str:
        """What is left at the end, less a character that was cut short."""
        return self._decode(self._window)[self._sent_length :].rstrip("\ufffd")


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
