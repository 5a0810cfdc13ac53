"""Train the next version of a head, and compare it with the current one on held-out replies."""

import random
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
from mlx.utils import tree_unflatten

from mtplx.kernels.interface import to_numpy
from mtplx.learning.buffer import Excerpt, ReplayBuffer, count_rows
from mtplx.learning.store import Learned
from mtplx.learning.vocabulary import draft_vocabulary, updated_counts
from mtplx.models.heads.mtp import MtpHead
from mtplx.models.loader import LoadedModel
from mtplx.models.locate import ModelFiles
from mtplx.models.weights import Weights
from mtplx.training import evaluate
from mtplx.training.examples import tokens_by_count
from mtplx.training.head import TrainableHead, trainable_copy
from mtplx.training.teacher import Teacher
from mtplx.training.train import Recipe, Trainer

EPOCHS = 3
MIN_STEPS = 8
BATCH_TOKENS = 800
REPLAY_RATIO = 1.0  # rows of older excerpts for each new row
# The trained weights' share in an average with those that training began from. Averaging gains
# nearly as much, and forgets less of other kinds of work.
AVERAGING_WEIGHT = 0.6
MIN_GAIN = 1.01  # in tokens per forward pass; less may be noise
RATE_SHARE = 0.7  # of the rates for a new head


class Dataset(NamedTuple):
    new: list[Excerpt]
    replayed: list[Excerpt]
    held_out: list[Excerpt]

    @classmethod
    def from_buffer(cls, buffer: ReplayBuffer, seed: int) -> "Dataset":
        new = [excerpt for excerpt in buffer.training if excerpt.is_new]
        older = [excerpt for excerpt in buffer.training if not excerpt.is_new]
        random.Random(seed).shuffle(older)
        replayed, wanted_rows = [], REPLAY_RATIO * count_rows(new)
        while older and wanted_rows > 0:
            replayed.append(older.pop())
            wanted_rows -= replayed[-1].rows
        return cls(new, replayed, buffer.held_out)

    @property
    def nbytes(self) -> int:
        return sum(excerpt.nbytes for part in self for excerpt in part)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    parameters: Weights
    token_counts: mx.array
    # Tokens per forward pass on the held-out replies.
    score: float
    current_score: float
    published_score: float

    @property
    def is_better(self) -> bool:
        return self.score >= MIN_GAIN * self.current_score


class CandidateTrainer:
    def __init__(self, model: LoadedModel, files: ModelFiles, low_rank: bool) -> None:
        assert model.head
        self._model, self._files, self._low_rank = model, files, low_rank
        self._published, self._teacher = model.head, Teacher.of(model)

    def train(
        self, current: Learned, data: Dataset, rate_factor: float
    ) -> Generator[None, None, Candidate]:
        """Go on from the current version. It yields between small pieces of work."""
        head = yield from trainable_copy(self._model, self._files, self._low_rank)
        published_score = current_score = _score((yield from self._draft(head, data, None)))
        if current.parameters:
            head.module.update(tree_unflatten(list(current.parameters.items())))
            current_score = _score((yield from self._draft(head, data, current.token_counts)))
        counts = updated_counts(current.token_counts, data.new, self._model.vocabulary_size)
        examples, recipe = data.new + data.replayed, self._recipe(rate_factor)
        frequent_ids = tokens_by_count(to_numpy(counts), prior_weight=3000)
        trainer = Trainer(head, self._teacher, examples, frequent_ids, recipe)
        num_steps = max(MIN_STEPS, EPOCHS * trainer.steps_per_epoch)
        start = trainer.parameters
        for step in range(num_steps):
            yield from trainer.step_in_parts(step / num_steps)
        for name, trained in trainer.parameters.items():
            averaged = start[name] + AVERAGING_WEIGHT * (trained - start[name])
            head.module.update(tree_unflatten([(name, averaged)]))
            mx.eval(averaged)
            yield
        drafts = yield from self._draft(head, data, counts)
        yield
        return Candidate(
            parameters=_calibrated(trainer.parameters, evaluate.calibrate(drafts)),
            token_counts=counts,
            score=_score(drafts),
            current_score=current_score,
            published_score=published_score,
        )

    def _recipe(self, rate_factor: float) -> Recipe:
        recipe = Recipe(
            batch_tokens=BATCH_TOKENS,
            rate_factor=RATE_SHARE * rate_factor,
            warmup_steps=4,
            multi_step_from=0.5,
        )
        return recipe.for_trained_head(self._model)

    def is_no_worse_when_served(
        self, new: MtpHead, current: MtpHead, data: Dataset
    ) -> Generator[None, None, bool]:
        """Quantizing a head to few bits can undo what its float copy has gained."""
        counts = []
        for head in (new, current):
            steps = evaluate.count_correct_first_drafts(head, self._teacher, data.held_out)
            counts.append((yield from steps))
        return counts[0] >= counts[1]

    def _draft(
        self, head: TrainableHead, data: Dataset, counts: mx.array | None
    ) -> Generator[None, None, list[evaluate.DraftResults]]:
        vocabulary = draft_vocabulary(self._published, counts)
        return evaluate.draft_in_parts(head, self._teacher, data.held_out, vocabulary)


def _score(drafts: list[evaluate.DraftResults]) -> float:
    return evaluate.acceptance(drafts).tokens_per_forward


def _calibrated(parameters: Weights, scale: float) -> Weights:
    """Scale the logits, so that the head's confidence matches its acceptance rate."""
    scaled = {name: parameters[name] * scale for name in evaluate.LOGIT_GAINS if name in parameters}
    mx.eval(scaled)
    return parameters | scaled
