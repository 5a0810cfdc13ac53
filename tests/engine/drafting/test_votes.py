"""The chances that votes give, and how they follow the text."""

import math
import random

import pytest

from mtplx.engine.drafting.votes import Vote, Voter, VoteWeights


def test_agreement_raises_a_tokens_chance_and_disagreement_lowers_it():
    weights, match = VoteWeights(), Vote.of_match(5, Voter.OWN_TEXT, 4)
    alone = weights.chances([match])[5]
    assert weights.chances([match, Vote.of_head(5, 0.5)])[5] > alone
    split = weights.chances([match, Vote.of_head(6, 0.5)])
    assert split[5] < alone
    assert sum(split.values()) < 1


@pytest.mark.parametrize("voter", [Voter.OWN_TEXT, Voter.OTHER_REPLIES])
def test_the_chances_approach_how_often_each_match_length_is_right(voter):
    weights, rates, rng = VoteWeights(), {1: 0.05, 16: 0.4}, random.Random(0)
    for _ in range(500):
        for length, rate in rates.items():
            weights.observe([Vote.of_match(5, voter, length)], 5 if rng.random() < rate else 6)
    for length, rate in rates.items():
        chance = weights.chances([Vote.of_match(5, voter, length)])[5]
        assert chance == pytest.approx(rate, abs=0.15)


@pytest.mark.parametrize("chance", [0.0, 1.0])
def test_a_head_that_is_never_or_always_right_has_a_finite_vote(chance):
    assert math.isfinite(Vote.of_head(5, chance).strength)
