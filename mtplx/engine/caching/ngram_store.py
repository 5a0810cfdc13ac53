"""N-gram indexes that outlive a request: one for each recent conversation, and a shared one.

The shared one holds replies. A model often repeats itself, but seldom a prompt that it cannot see.
"""

from collections.abc import Sequence

import numpy as np

from mtplx.engine.caching.ngram_index import MAX_MATCH, MIN_CAPACITY, NgramIndex, bytes_for

MAX_CONVERSATIONS = 8
MAX_SHARED_TOKENS = 2**18
BOUNDARY = -1  # between two texts in the shared index


class NgramStore:
    def __init__(self, max_bytes: int) -> None:
        self.shared = NgramIndex()  # it is replaced when old text is dropped
        self._conversations: list[NgramIndex] = []  # the least recently used first
        self._limit = self._max_bytes = max_bytes

    @property
    def used(self) -> int:
        return self.shared.nbytes + sum(index.nbytes for index in self._conversations)

    def take(self, prompt: Sequence[int]) -> NgramIndex:
        """An index of some start of `prompt`, for the caller to extend."""
        tokens = np.array(prompt, np.int32)
        lengths = [_common_length(tokens, index) for index in self._conversations]
        longest = max(lengths, default=0)
        for index, length in zip(self._conversations, lengths, strict=True):
            # A prompt that parts early, such as a sub-agent's, leaves the conversation its index.
            if length == longest and 2 * length > len(index.tokens):
                self._conversations.remove(index)
                index.truncate(length)
                return index
        return NgramIndex()

    def put(self, index: NgramIndex, reply_start: int) -> None:
        """Keep a conversation's index, and share its reply with the words that led to it."""
        self._conversations = [*self._conversations, index][-MAX_CONVERSATIONS:]
        if reply_start < len(index.tokens):
            self._share([*index.tokens[max(0, reply_start - MAX_MATCH) :], BOUNDARY])
        self.shrink(self._limit)

    def shrink(self, max_bytes: int) -> None:
        """Use at most this much memory from now on."""
        self._limit = min(self._max_bytes, max_bytes)
        while self._conversations and self.used > self._limit:
            del self._conversations[0]
        if self.shared.nbytes > self._limit:
            self.shared = NgramIndex()

    def _share(self, tokens: list[int]) -> None:
        capacity = MAX_SHARED_TOKENS
        while capacity > MIN_CAPACITY and bytes_for(capacity) > self._limit // 2:
            capacity //= 2
        if len(self.shared.tokens) + len(tokens) > capacity:
            # Half is dropped at once, so that the index is seldom built again.
            tokens = [*self.shared.tokens[-capacity // 2 :], *tokens][-capacity // 2 :]
            self.shared = NgramIndex()
        self.shared.extend(tokens)


def _common_length(tokens: np.ndarray, index: NgramIndex) -> int:
    length = min(len(tokens), len(index.tokens))
    differs = tokens[:length] != np.frombuffer(index.tokens, np.int32)[:length]
    return int(differs.argmax()) if differs.any() else length
