"""Fit a head's copy bonuses again, on answers that it was not trained on.

A head partly memorises its training answers, so it needs less help from copying there than on
new text. Training therefore leaves the bonuses too small.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mtplx.kernels.copies import LEVELS
from mtplx.kernels.interface import to_numpy
from mtplx.training.examples import Example, ExampleSource
from mtplx.training.head import TrainableHead
from mtplx.training.scorer import Scorer
from mtplx.training.teacher import Teacher
from mtplx.training.unroll import make_batch

PRIOR_WEIGHT = 2.0  # keeps a bonus near its trained value when few rows have its level
MIN_LOGIT_WEIGHT = 0.25  # a barely trained head would otherwise get unbounded bonuses
MAX_NEWTON_STEPS = 100


class Candidates(NamedTuple):
    """The head's best token of each copy level. Whatever the bonuses, it drafts one of these."""

    logits: Any  # [rows, LEVELS], with the trained bonuses; -inf where no token has the level
    is_correct: Any  # [rows, LEVELS]


def refit_copy_bonuses(
    head: TrainableHead, model: Teacher, held_out: Sequence[ExampleSource], draft_vocabulary: Any
) -> None:
    """Change the bonuses of `head`, if it has any, to those that suit `held_out` best."""
    if "copy_bonuses" not in head.module or draft_vocabulary is None:
        return
    chunks = [
        chunk
        for source in held_out
        for chunk in _candidates(head, model, source.read(), draft_vocabulary)
    ]
    candidates = Candidates(*map(np.concatenate, zip(*chunks, strict=True)))
    fitted = to_numpy(head.module.copy_bonuses) + bonus_corrections(candidates)
    head.module.copy_bonuses = mx.array(fitted, mx.float32)


def _candidates(
    head: TrainableHead, model: Teacher, example: Example, draft_vocabulary: Any
) -> Iterator[Candidates]:
    (features,) = head.unroll(make_batch([example], model.target.embed), depth=1)
    scorer = Scorer(model, example, draft_vocabulary, head.module.copy_bonuses)
    expected = example.tokens[example.prompt_length + 1 :]
    for rows in scorer.chunks(len(expected)):
        has_level = scorer.levels[rows][:, None] == np.arange(LEVELS)[:, None]
        logits = np.where(has_level, scorer.of_head(features, rows)[:, None], -np.inf)
        best = logits.max(-1)
        is_expected = scorer.ids[logits.argmax(-1)] == expected[rows][:, None]
        yield Candidates(best, is_expected & np.isfinite(best))


def bonus_corrections(candidates: Candidates) -> Any:
    """What to add to each level's bonus, so that the correct candidate is likeliest to be drafted.

    This is a multinomial logistic regression, with a weight for the logit and one for each level
    but the first. The logit's weight keeps an overconfident head from distorting the others.
    """
    can_be_correct = candidates.is_correct.any(-1)
    logits, is_correct = (each[can_be_correct] for each in candidates)
    exists = np.isfinite(logits)
    inputs = np.zeros((*logits.shape, LEVELS)) + np.eye(LEVELS)  # [rows, candidates, weights]
    inputs[..., 0] = np.where(exists, logits, 0)
    prior = np.eye(LEVELS)[0]
    weights = prior.copy()
    for _ in range(MAX_NEWTON_STEPS):
        scores = np.where(exists, inputs @ weights, -np.inf)
        probs = np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))
        centred = inputs - np.einsum("rc,rcw->rw", probs, inputs)[:, None]
        gradient = PRIOR_WEIGHT * (weights - prior) - centred[is_correct].sum(0)
        weighted = (centred * probs[..., None]).reshape(-1, LEVELS)
        hessian = PRIOR_WEIGHT * np.eye(LEVELS) + weighted.T @ centred.reshape(-1, LEVELS)
        step = np.linalg.solve(hessian, gradient)
        weights -= step / max(1, np.abs(step).max())  # a full Newton step can overshoot
        if np.abs(step).max() < 1e-4:
            break
    return np.append(0, weights[1:] / max(weights[0], MIN_LOGIT_WEIGHT))
