"""Drafts from the context: find the longest suffix that came before, and copy what followed it."""

from bisect import bisect_right
from dataclasses import dataclass, field

from mtplx.engine.drafting.drafter import LookupDrafter
from mtplx.engine.sequence import Sequence

# Matches are grouped by length. These are each group's shortest match, and its acceptance rate
# before the reply has shown its own.
LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
PRIORS = (0.15, 0.3, 0.42, 0.55, 0.68, 0.78, 0.86, 0.92, 0.96)
PRIOR_TRIALS = 8
DECAY = 0.98  # for each trial in the same group
MIN_SURVIVAL = 0.02  # a guess ends where so little chance is left that it is all right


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


@dataclass
class NgramState:
    index: SuffixAutomaton = field(default_factory=SuffixAutomaton)
    hits: list[float] = field(default_factory=lambda: [0.0] * len(LENGTHS))
    trials: list[float] = field(default_factory=lambda: [0.0] * len(LENGTHS))

    def read(self, tokens: list[int], reply_start: int) -> None:
        for position in range(self.index.size, len(tokens)):
            length, end = self.index.match
            # Every token of the reply tests a guess, whether or not that was sent as a draft.
            if length and position >= reply_start:
                group, is_hit = _group_of(length), tokens[end] == tokens[position]
                self.hits[group] = DECAY * self.hits[group] + (1 if is_hit else 0)
                self.trials[group] = DECAY * self.trials[group] + 1
            self.index.append(tokens[position])

    def chance(self, match_length: int) -> float:
        group = _group_of(match_length)
        prior_hits = PRIOR_TRIALS * PRIORS[group]
        return (self.hits[group] + prior_hits) / (self.trials[group] + PRIOR_TRIALS)


class NgramDrafter(LookupDrafter[NgramState]):
    def new_state(self, sequence: Sequence) -> NgramState:
        return NgramState()

    def guess(
        self, sequence: Sequence, state: NgramState, max_tokens: int
    ) -> tuple[list[int], list[float]]:
        state.read(sequence.tokens, len(sequence.request.prompt))
        length, end = state.index.match
        if not length:
            return [], []
        # A copy that reaches the end of the text is a loop, so it goes round again.
        copied = sequence.tokens[end : end + max_tokens] * max_tokens
        chances: list[float] = []
        survival = 1.0
        while len(chances) < max_tokens and survival > MIN_SURVIVAL:
            chances.append(state.chance(length + len(chances)))
            survival *= chances[-1]
        return copied[: len(chances)], chances


def _group_of(match_length: int) -> int:
    return bisect_right(LENGTHS, match_length) - 1
