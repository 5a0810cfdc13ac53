"""Fitting the copy bonuses on held-out answers."""

import numpy as np

from mtplx.kernels.copies import LEVELS
from mtplx.training.copy_bonuses import Candidates, bonus_corrections

MISSING = np.array([0, 0.5, 1, 1.5, 2, 2, 2.5, 3])


def candidates_of(logits, true_logits):
    """The correct candidate of each row is sampled from `true_logits`."""
    noise = np.random.default_rng(1).gumbel(size=logits.shape)
    return Candidates(logits, np.eye(LEVELS, dtype=bool)[(true_logits + noise).argmax(-1)])


def random_logits(rows):
    random = np.random.default_rng(0)
    logits = random.normal(20, 2, (rows, LEVELS))
    logits[:, 1:][random.random((rows, LEVELS - 1)) < 0.5] = -np.inf
    return logits


def test_missing_bonuses_are_found_in_the_units_of_an_overconfident_head():
    logits = random_logits(8000)
    corrections = bonus_corrections(candidates_of(2 * logits, logits + MISSING))
    np.testing.assert_allclose(corrections, 2 * MISSING, atol=0.4)


def test_a_level_that_never_occurs_keeps_its_trained_bonus():
    logits = random_logits(500)
    logits[:, -1] = -np.inf
    corrections = bonus_corrections(candidates_of(logits, logits + MISSING))
    assert corrections[-1] == 0 < corrections[-2]


def test_a_head_that_is_never_right_keeps_its_bonuses():
    never = Candidates(random_logits(50), np.zeros((50, LEVELS), bool))
    assert not bonus_corrections(never).any()


def test_a_head_whose_logits_say_nothing_gets_bounded_bonuses():
    logits = random_logits(2000)
    corrections = bonus_corrections(candidates_of(logits, np.where(logits > 0, MISSING, -np.inf)))
    assert 3 < corrections.max() < 20
