"""A model's vocabulary as llguidance needs it: each token's bytes, and a way to tokenize."""

import functools
import threading
from typing import Any

from mtplx.models.tokenizer import Tokenizer
from mtplx.types import OptionError

# llguidance tokenizes all the text that a grammar forces, at every step. Only its start is used.
MAX_FORCED_LENGTH = 512  # characters
NOT_TEXT = b"\xff"  # llguidance's prefix for a token that no text matches
_lock = threading.Lock()


class _Tokens:
    """What llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, native: Any, tokens: list[bytes]) -> None:
        self._native, self.tokens, self.eos_token_id = native, tokens, native.eos_token
        self._ids = {text: token for token, text in enumerate(tokens)}

    def __call__(self, text: str) -> list[int]:
        """The model's own tokens for the start of `text`, if they spell it exactly.

        They do not if the tokenizer normalizes the text, or if it holds an end token's name.
        """
        if not isinstance(text, str):
            raise TypeError("TokenizerWrapper passes text only if bytes are refused.")
        text = text[:MAX_FORCED_LENGTH]
        data = text.encode()
        tokens, position = [], 0
        for token in self._native.tokenize_str(text):
            if not data.startswith(self.tokens[token], position):
                break
            tokens.append(token)
            position += len(self.tokens[token])
        return tokens + self._longest_matches(data[position:])

    def _longest_matches(self, data: bytes) -> list[int]:
        tokens = []
        while data:
            prefixes = (data[:length] for length in range(min(len(data), 16), 0, -1))
            prefix = next((each for each in prefixes if each in self._ids), None)
            if prefix is None:
                break
            tokens.append(self._ids[prefix])
            data = data[len(prefix) :]
        return tokens


def vocabulary(tokenizer: Tokenizer, size: int, added_tokens_are_text: bool = True) -> Any:
    """An LLTokenizer for a model with `size` logits. It is made once, on whichever thread asks.

    End tokens and unused ids never match text. Added tokens such as `<think>` do, unless
    `added_tokens_are_text` is false: then a grammar can only refer to them by name or id.
    """
    with _lock:
        return _build(tokenizer, size, added_tokens_are_text)


@functools.lru_cache(maxsize=4)
def _build(tokenizer: Tokenizer, size: int, added_tokens_are_text: bool) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper
    from llguidance.hf import from_tokenizer

    ends = sorted(tokenizer.end_tokens) or None
    try:
        native = from_tokenizer(tokenizer.wrapped._tokenizer, size, ends, slices=[])
    except ValueError as error:
        raise OptionError(f"Grammars do not work with this model's tokenizer: {error}") from error
    tokens = [_bytes_of(native, token) for token in range(size)]
    for token, added in tokenizer.backend.get_added_tokens_decoder().items():
        if added_tokens_are_text and native.is_special_token(token):
            tokens[token] = added.content.encode()
    for token in native.eos_tokens:
        tokens[token] = NOT_TEXT + tokens[token].removeprefix(NOT_TEXT)
    return LLTokenizer(TokenizerWrapper(_Tokens(native, tokens)), eos_token=native.eos_tokens)


def _bytes_of(native: Any, token: int) -> bytes:
    data: bytes = native.decode_bytes([token])
    is_unused = data == b"<[%d]>" % token
    return NOT_TEXT + data if is_unused or native.is_special_token(token) else data
