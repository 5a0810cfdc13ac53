"""A hash table from the n-grams of a text to where each was last seen."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

ORDERS = (1, 2, 3, 4, 6, 10, 16)  # the lengths of the n-grams that are indexed
MAX_MATCH = 32  # tokens that a search compares; a match that goes on may grow longer
# A new entry overwrites whatever has its slot, so the table is kept mostly empty.
SLOTS_PER_TOKEN = 16
MIN_CAPACITY = 1024  # tokens
MAX_SCALAR_TOKENS = 4  # more are quicker to index with NumPy
_MULTIPLIER, _BITS = 0x9E3779B97F4A7C15, 64  # Fibonacci hashing: a hash's top bits are its slot
_MASK = 2**_BITS - 1
_WINDOW = ORDERS[-1]
_CHUNK_TOKENS = 4096  # indexed at once, so that NumPy's arrays stay small
# [window, orders]: the coefficients of the polynomial hash that `_slots_of` computes.
_POWERS = np.array(
    [
        [pow(_MULTIPLIER, order - age, 2**_BITS) if age < order else 0 for order in ORDERS]
        for age in reversed(range(_WINDOW))
    ],
    np.uint64,
)


class NgramMatch(NamedTuple):
    length: int = 0  # of the suffix that was found, which is 0 if none was
    end: int = 0  # the index of the token that followed it


def bytes_for(num_tokens: int) -> int:
    """The memory that an index of this many tokens takes."""
    return 4 * (num_tokens + SLOTS_PER_TOKEN * _capacity_for(num_tokens))


def _capacity_for(num_tokens: int) -> int:
    return max(MIN_CAPACITY, 1 << (num_tokens - 1).bit_length())


class NgramIndex:
    """Every entry is checked against the text when it is read, so a stale one does no harm."""

    def __init__(self) -> None:
        self.tokens = array("i")
        self._slots = array("i")
        self._shift = _BITS

    @property
    def nbytes(self) -> int:
        return 4 * (len(self.tokens) + len(self._slots))

    def extend(self, tokens: Sequence[int]) -> None:
        """An n-gram is indexed once a token follows it, so the text's end never matches itself."""
        start = len(self.tokens)
        self.tokens.extend(tokens)
        if len(self.tokens) * SLOTS_PER_TOKEN > len(self._slots):
            size = SLOTS_PER_TOKEN * _capacity_for(len(self.tokens))
            self._slots, self._shift = array("i", [0]) * size, _BITS - (size - 1).bit_length()
            start = 0
        stop = len(self.tokens)
        # NumPy takes only the positions that have a whole window before them.
        first_whole = min(stop, max(start, _WINDOW)) if stop - start > MAX_SCALAR_TOKENS else stop
        for end in range(start, first_whole):
            for _, slot in self._slots_of(self.tokens, end):
                self._slots[slot] = end
        for first in range(first_whole, stop, _CHUNK_TOKENS):
            self._index(first, min(stop, first + _CHUNK_TOKENS))

    def truncate(self, length: int) -> None:
        del self.tokens[length:]

    def find(self, context: Sequence[int]) -> NgramMatch:
        """The latest copy of the longest indexed n-gram that `context` ends with."""
        best_length = best_end = 0
        for order, slot in self._slots_of(context, len(context)) if self.tokens else ():
            end = self._slots[slot]
            if not end:  # this n-gram has never been seen, so neither has a longer one
                break
            if order > best_length and end < len(self.tokens):
                length = self._match_length(context, end)
                if length >= order:
                    best_length, best_end = length, end
        return NgramMatch(best_length, best_end)

    def follow(self, length: int, end: int, context: Sequence[int]) -> tuple[int, int]:
        """The match for `context`, given the one for all but its last token."""
        if length and end + 1 < len(self.tokens) and self.tokens[end] == context[-1]:
            return length + 1, end + 1
        return self.find(context)

    def _match_length(self, context: Sequence[int], end: int) -> int:
        limit, length = min(MAX_MATCH, len(context), end), 0
        while length < limit and self.tokens[end - 1 - length] == context[-1 - length]:
            length += 1
        return length

    def _slots_of(self, tokens: Sequence[int], end: int) -> Iterator[tuple[int, int]]:
        """The order and slot of each n-gram that ends before `tokens[end]`, from the shortest."""
        hashed = 0
        for order in range(1, min(end, _WINDOW) + 1):
            hashed = (hashed + tokens[end - order] + 1) * _MULTIPLIER & _MASK
            if order in ORDERS:
                yield order, hashed >> self._shift

    def _index(self, start: int, stop: int) -> None:
        """`_slots_of` for these positions at once."""
        terms = (np.array(self.tokens[start - _WINDOW : stop], np.int64) + 1).astype(np.uint64)
        offsets = np.arange(stop - start)[:, None]
        hashes = terms[offsets + np.arange(_WINDOW)] @ _POWERS  # [positions, orders]
        np.frombuffer(self._slots, np.int32)[hashes >> np.uint64(self._shift)] = start + offsets
