"""Score a head on held-out greedy answers, and calibrate its confidence."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mtplx.kernels.interface import to_numpy
from mtplx.models.heads.mtp import MtpHead
from mtplx.training.examples import Example, ExampleSource
from mtplx.training.head import TrainableHead, finished
from mtplx.training.scorer import Scorer
from mtplx.training.teacher import Teacher
from mtplx.training.unroll import make_batch

DEPTH = 3
# Scaling these calibrates the logits. It does not affect later draft steps, because the head
# normalises a hidden state that is fed back to it.
LOGIT_GAINS = ("norm.weight", "copy_bonuses")
LOGIT_SCALES = np.geomspace(0.25, 4, 49)
TEMPERATURE_FACTORS = (1.0, 0.8, 0.6, 0.4)  # candidates for `draft_temperature`
TYPICAL_TEMPERATURE = 0.7


class DraftResults(NamedTuple):
    """The head's greedy drafts at every row of one answer.

    The draft at depth d and row i continues the draft at depth d - 1 and row i - 1.
    """

    is_correct: Any  # [DEPTH, rows]
    top_logits: Any  # [DEPTH, rows, 10], in descending order
    # The target model's and the head's logits for the likeliest tokens, at every second row.
    likely_logits: Any  # [2, rows / 2, 32]


class Acceptance(NamedTuple):
    by_depth: list[float]  # each given that the drafts before it were accepted
    tokens_per_forward: float


def draft(
    head: TrainableHead, model: Teacher, examples: Sequence[ExampleSource], draft_vocabulary: Any
) -> list[DraftResults]:
    """Run the head over each example, drafting from `draft_vocabulary` and the context.

    If that is None, it drafts from the whole vocabulary.
    """
    return finished(draft_in_parts(head, model, examples, draft_vocabulary))


def draft_in_parts(
    head: TrainableHead, model: Teacher, examples: Sequence[ExampleSource], draft_vocabulary: Any
) -> Generator[None, None, list[DraftResults]]:
    """`draft`, which yields between small pieces of work."""
    results = []
    for source in examples:
        results.append((yield from _draft(head, model, source.read(), draft_vocabulary)))
    return results


def _draft(
    head: TrainableHead, model: Teacher, example: Example, draft_vocabulary: Any
) -> Generator[None, None, DraftResults]:
    batch = make_batch([example], model.target.embed)
    steps = head.unroll(batch, DEPTH)
    for features in steps:
        mx.eval(features)
        yield
    scorer = Scorer(model, example, draft_vocabulary, head.module.get("copy_bonuses"))
    expected = example.tokens[example.prompt_length + 1 :]
    is_correct = np.zeros((DEPTH, len(expected)), bool)
    top_logits, likely_logits = np.zeros((DEPTH, len(expected), 10), np.float32), []
    for rows in scorer.chunks(len(expected)):
        for depth, features in enumerate(steps):
            yield
            logits = scorer.of_head(features, rows)
            is_correct[depth, rows] = scorer.ids[logits.argmax(-1)] == expected[rows]
            top_logits[depth, rows] = -np.sort(np.partition(-logits, 9, axis=-1)[:, :10])
            if depth == 0:
                target_logits = scorer.plain(batch.target_states[rows][::2])
                likely_logits.append(_likeliest(target_logits, logits[::2]))
    return DraftResults(is_correct, top_logits, np.concatenate(likely_logits, axis=1))


def count_correct_first_drafts(
    head: MtpHead, model: Teacher, examples: Sequence[ExampleSource]
) -> Generator[None, None, int]:
    """For a head as it is served, with quantized weights. It yields as `draft_in_parts` does."""
    correct, listed = 0, None if head.vocabulary is None else to_numpy(head.vocabulary)
    for source in examples:
        example = source.read()
        states = mx.array(example.states[:-1]).flatten(1).astype(model.target.dtype)
        features = head.features_of_every_row(mx.array(example.tokens[1:-1]), states)
        features = features[example.prompt_length - 1 :].astype(mx.float32)
        mx.eval(features)
        scorer = Scorer(model, example, listed, head.copy_bonuses)
        expected = example.tokens[example.prompt_length + 1 :]
        for rows in scorer.chunks(len(expected)):
            yield
            drafted = scorer.ids[scorer.of_head(features, rows).argmax(-1)]
            correct += int(np.count_nonzero(drafted == expected[rows]))
    return correct


def _likeliest(*both: Any) -> Any:
    """The target model's and the head's logits, for the tokens that either finds likeliest."""
    relative = np.maximum(*(x - x.max(-1, keepdims=True) for x in both))
    likeliest = np.argpartition(-relative, 31)[:, :32]
    return np.stack([np.take_along_axis(x, likeliest, -1) for x in both])


def _rounds(drafts: DraftResults) -> Iterator[list[tuple[int, int]]]:
    """Replay speculative decoding over an answer.

    For each round, yields the (depth, row) of its drafts, up to and including the first wrong one.
    """
    row, rows = 0, drafts.is_correct.shape[1]
    while row < rows:
        attempted, num_accepted = [], 0
        for depth in range(min(DEPTH, rows - row)):
            attempted.append((depth, row + depth))
            if not drafts.is_correct[depth, row + depth]:
                break
            num_accepted += 1
        yield attempted
        row += num_accepted + 1


def acceptance(answers: list[DraftResults]) -> Acceptance:
    attempted, accepted = np.zeros(DEPTH), np.zeros(DEPTH)
    for drafts in answers:
        for chain in _rounds(drafts):
            for depth, row in chain:
                attempted[depth] += 1
                if drafts.is_correct[depth, row]:
                    accepted[depth] += 1
    return Acceptance(
        (accepted / attempted.clip(1)).tolist(), float(1 + accepted.sum() / attempted[0])
    )


def calibrate(answers: list[DraftResults]) -> float:
    """The factor on the head's logits at which its confidence best predicts acceptance."""
    places = [(d, place) for d in answers for chain in _rounds(d) for place in chain]
    top_logits = np.array([drafts.top_logits[place] for drafts, place in places])
    is_correct = np.array([drafts.is_correct[place] for drafts, place in places])
    errors = []
    for scale in LOGIT_SCALES:
        confidence = 1 / np.exp(scale * (top_logits - top_logits[:, :1])).sum(-1)
        errors.append(np.square(confidence - is_correct).mean())
    return float(LOGIT_SCALES[np.argmin(errors)])


def draft_temperature(answers: list[DraftResults], scale: float) -> float:
    """The factor on the temperature at which sampled drafts are accepted most often.

    The drafts are sampled with the target model's noise, from the head's logits times `scale`.
    """
    target, head = np.concatenate([drafts.likely_logits for drafts in answers], axis=1)
    noise = np.random.default_rng(0).gumbel(size=(8, *target.shape)) * TYPICAL_TEMPERATURE
    target_tokens = (target + noise).argmax(-1)

    def matches(factor: float) -> int:
        draft_tokens = (head * scale / factor + noise).argmax(-1)
        return int(np.count_nonzero(draft_tokens == target_tokens))

    return max(TEMPERATURE_FACTORS, key=matches)
