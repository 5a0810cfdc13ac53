"""Drafts from the context: find the longest end of the text that came before, and copy on."""

from bisect import bisect_right

from mtplx.engine.sequence import Sequence

# The least match length of each level, and its chance before the reply has shown its own.
LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
PRIORS = (0.15, 0.3, 0.42, 0.55, 0.68, 0.78, 0.86, 0.92, 0.96)
PRIOR_WEIGHT = 8
MEMORY = 0.98  # for each trial at the same level


class SuffixAutomaton:
    """Each state stands for substrings that end at the same places. Constant amortised work."""

    def __init__(self) -> None:
        self._next: list[dict[int, int]] = [{}]
        self._link, self._length, self._end = [-1], [0], [0]
        self._last = 0
        self.size = 0
        self.match = (0, 0)  # the longest repeated suffix: its length, and where a copy ends

    def _add_state(self, transitions: dict[int, int], link: int, length: int, end: int) -> int:
        self._next.append(transitions)
        self._link.append(link)
        self._length.append(length)
        self._end.append(end)
        return len(self._next) - 1

    def append(self, token: int) -> None:
        following, link, length = self._next, self._link, self._length
        self.size += 1
        state, self._last = self._last, self._add_state({}, 0, self.size, self.size)
        while state >= 0 and token not in following[state]:
            following[state][token] = self._last
            state = link[state]
        repeated = following[state][token] if state >= 0 else 0
        if state >= 0 and length[repeated] > length[state] + 1:
            longer = repeated
            repeated = link[longer] = self._add_state(
                following[longer].copy(), link[longer], length[state] + 1, self._end[longer]
            )
            while state >= 0 and following[state].get(token) == longer:
                following[state][token] = repeated
                state = link[state]
        link[self._last] = repeated
        self.match = length[repeated], self._end[repeated]
        self._end[repeated] = self.size  # the latest copy is the likeliest to go on the same way


class Ngrams:
    def __init__(self, sequence: Sequence) -> None:
        self._index = SuffixAutomaton()
        self._hits, self._tries = [0.0] * len(LENGTHS), [0.0] * len(LENGTHS)

    def guess(self, sequence: Sequence, most: int) -> tuple[list[int], list[float]]:
        index, tokens = self._index, sequence.tokens
        for position in range(index.size, len(tokens)):
            length, end = index.match
            # Every token of the reply tests a guess, whether or not that was sent as a draft.
            if length and position >= sequence.stats.prompt_tokens:
                level = bisect_right(LENGTHS, length) - 1
                self._hits[level] = MEMORY * self._hits[level] + (tokens[end] == tokens[position])
                self._tries[level] = MEMORY * self._tries[level] + 1
            index.append(tokens[position])
        length, end = index.match
        if not length:
            return [], []
        copied = (tokens[end : end + most] * most)[:most]  # a copy that reaches the end is a loop
        chances = [
            (hits + PRIOR_WEIGHT * prior) / (tries + PRIOR_WEIGHT)
            for hits, tries, prior in zip(self._hits, self._tries, PRIORS, strict=True)
        ]
        return copied, [chances[bisect_right(LENGTHS, length + i) - 1] for i in range(most)]
