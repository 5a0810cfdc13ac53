"""Score a head on held-out greedy answers, and calibrate its confidence."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mtplx.forge.examples import Example, Stored
from mtplx.forge.teacher import Teacher
from mtplx.forge.unroll import copy_levels, make_batch, unroll
from mtplx.kernels.interface import to_numpy
from mtplx.models.heads.mtp import HeadModule

DEPTH = 3
SCALES = np.geomspace(0.25, 4, 49)
SHARES = (1.0, 0.8, 0.6, 0.4)  # of the temperature, for sampled drafts
TYPICAL_TEMPERATURE = 0.7


class Drafts(NamedTuple):
    """Over one answer. Row i of a later draft continues the chain from row i - 1."""

    right: Any  # [DEPTH, rows]
    best: Any  # [DEPTH, rows, 10], logits in descending order
    sampled: (
        Any  # some rows' likeliest tokens: [2, rows, tokens], the trunk's logits and the head's
    )


class Acceptance(NamedTuple):
    by_depth: list[float]  # each given that the drafts before it were accepted
    tokens_per_forward: float


def draft(head: HeadModule, model: Teacher, examples: list[Stored], common: Any) -> list[Drafts]:
    """`common` is the head's draft vocabulary."""
    return [_draft(head, model, stored.read(), common) for stored in examples]


def _draft(head: HeadModule, model: Teacher, example: Example, common: Any) -> Drafts:
    training, ids = model.operations, np.union1d(common, example.tokens)
    batch, levels = make_batch([example], model.target.embed), copy_levels(example, ids)
    states = mx.concatenate([batch.wanted, *unroll(head, batch, DEPTH, training)])
    output = model.operations.output_rows(model.target.output, mx.array(ids))
    scores = to_numpy(training.matmul(states, output, (False, True))).reshape(-1, *levels.shape)
    trunk, logits = scores[0], scores[1:] + to_numpy(head.copy_bonuses)[levels]
    logits[:, (levels == 0) & ~np.isin(ids, common)] = -np.inf
    right = ids[logits.argmax(-1)] == example.tokens[example.prompt_length + 1 :]
    best = -np.sort(np.partition(-logits, 9, axis=-1)[..., :10])
    likely = np.argsort(
        -np.maximum(*(x[::2] - x[::2].max(-1)[:, None] for x in (trunk, logits[0])))
    )
    sampled = [np.take_along_axis(x[::2], likely[:, :32], -1) for x in (trunk, logits[0])]
    return Drafts(right, best, np.stack(sampled))


def _rounds(drafts: Drafts) -> Iterator[list[tuple[int, int]]]:
    """Each round's drafts up to its first wrong one, as depth and row."""
    row, rows = 0, drafts.right.shape[1]
    while row < rows:
        tried: list[tuple[int, int]] = []
        while len(tried) < min(DEPTH, rows - row) and (not tried or drafts.right[tried[-1]]):
            tried.append((len(tried), row + len(tried)))
        yield tried
        row += len(tried) + drafts.right[tried[-1]]


def acceptance(answers: list[Drafts]) -> Acceptance:
    tried, accepted = np.zeros(DEPTH), np.zeros(DEPTH)
    for drafts in answers:
        for place in (place for chain in _rounds(drafts) for place in chain):
            tried[place[0]] += 1
            accepted[place[0]] += drafts.right[place]
    return Acceptance((accepted / tried.clip(1)).tolist(), float(1 + accepted.sum() / tried[0]))


def calibrate(answers: list[Drafts]) -> float:
    """The factor on the logits that makes confidence the chance of acceptance."""
    places = [(d, place) for d in answers for chain in _rounds(d) for place in chain]
    best = np.array([drafts.best[place] for drafts, place in places])
    right = np.array([drafts.right[place] for drafts, place in places])
    errors = [
        np.square(1 / np.exp(s * (best - best[:, :1])).sum(-1) - right).mean() for s in SCALES
    ]
    return float(SCALES[np.argmin(errors)])


def draft_temperature(answers: list[Drafts], scale: float) -> float:
    """The share of the temperature at which drafts that share the trunk's noise agree most."""
    trunk, head = np.concatenate([drafts.sampled for drafts in answers], axis=1)
    noise = np.random.default_rng(0).gumbel(size=(8, *trunk.shape)) * TYPICAL_TEMPERATURE
    drawn = (trunk + noise).argmax(-1)
    return max(SHARES, key=lambda share: ((head * scale / share + noise).argmax(-1) == drawn).sum())
