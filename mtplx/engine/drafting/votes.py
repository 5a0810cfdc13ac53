"""Turn several sources' guesses at one token into a chance for each guess.

This is a softmax regression. Each source that names a token adds to that token's score, and "none
of these" has a score of 0. The weights go on learning from the reply, by gradient descent.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple


class Voter(IntEnum):
    OWN_TEXT = 0  # a match in the sequence's own tokens
    OTHER_REPLIES = 1  # a match in the shared index
    HEAD = 2


# A vote adds its voter's bias, and its slope times its strength. The starting values were fitted to
# SmolLM2-360M's replies in agent conversations and chats that are no part of any benchmark.
BIASES = (-1.1, -1.5, 0.2)
SLOPES = (0.96, 0.6, 0.9)
AGREEMENT = 1.2  # is added for each vote for a token after its first
LEARNING_RATE = 0.05
SLOPE_LEARNING_RATE = 0.01  # lower, because strengths go up to 6
MAX_MATCH_LENGTH = 64  # a longer match is no better evidence
MIN_CHANCE = 0.01  # that a head's token is right, and that it is wrong


class Vote(NamedTuple):
    token: int
    voter: Voter
    strength: float

    @classmethod
    def of_match(cls, token: int, voter: Voter, match_length: int) -> "Vote":
        return cls(token, voter, math.log2(min(match_length, MAX_MATCH_LENGTH)))

    @classmethod
    def of_head(cls, token: int, chance: float) -> "Vote":
        odds = max(MIN_CHANCE, chance) / max(MIN_CHANCE, 1 - chance)
        return cls(token, Voter.HEAD, math.log(odds))


class VoteWeights:
    def __init__(self) -> None:
        self._biases, self._slopes = list(BIASES), list(SLOPES)

    def chances(self, votes: Sequence[Vote]) -> dict[int, float]:
        """For each token that has a vote, the chance that it comes next."""
        odds: dict[int, float] = {}
        for token, voter, strength in votes:
            score = self._biases[voter] + self._slopes[voter] * strength
            if token in odds:
                odds[token] *= math.exp(score + AGREEMENT)
            else:
                odds[token] = math.exp(score)
        total = 1 + sum(odds.values())
        return {token: each / total for token, each in odds.items()}

    def observe(self, votes: Sequence[Vote], true_token: int) -> None:
        chances = self.chances(votes)
        for token, voter, strength in votes:
            outcome = 1.0 if token == true_token else 0.0
            error = outcome - chances[token]
            self._biases[voter] += LEARNING_RATE * error
            self._slopes[voter] += SLOPE_LEARNING_RATE * error * strength
