"""Train a head by distillation from the target model."""

import math
import random
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.optimizers import Adam
from mlx.utils import tree_flatten, tree_unflatten

from mtplx.kernels.copies import LEVELS
from mtplx.kernels.interface import to_numpy
from mtplx.models.loader import LoadedModel
from mtplx.models.weights import Weights
from mtplx.training.examples import Example, ExampleSource
from mtplx.training.head import TrainableHead, finished
from mtplx.training.muon import Muon
from mtplx.training.teacher import Teacher
from mtplx.training.unroll import copy_levels, make_batch, with_dropout

AGREEMENT_SHARE = 0.7  # of the loss on tokens; the rest is cross-entropy
# Learning rates. The input matrices start close to their optimum, and the layer starts untrained.
INPUT_RATE, LAYER_RATE, GAIN_RATE, BONUS_RATE, ADAPTER_RATE = 6e-4, 2e-3, 5e-3, 2e-2, 5e-3
ADAM_BETAS = [0.9, 0.95]
REFERENCE_WIDTH = 1024  # the rates suit this width, and a wider head needs lower ones
GPU_LOSS_VOCABULARY = 4096  # a published head drafts from all tokens, but a CPU cannot afford these


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are for a new head."""

    batch_tokens: int = 1500
    micro_batch_tokens: int = 1500  # a longer example is still taken whole
    loss_vocabulary: int = 1536  # the most frequent tokens; each batch adds its own
    # Data is scarce, and a softened distribution tells the head more about each position.
    temperature: float = 1.3
    feature_weight: float = 2.0  # of the predicted hidden state's error in the loss
    dropout: float = 0.15  # of the target model's hidden states
    rate_factor: float = 1.0
    weight_decay: float = 0.1
    warmup_steps: int = 10
    multi_step_from: float = 0.6  # from this progress, the head also trains on its own output

    def for_trained_head(self, model: LoadedModel) -> "Recipe":
        """This recipe, adapted to training the model's own head further."""
        width = Teacher.of(model).target.args.hidden_size
        is_gpu = model.platform.device.is_asynchronous
        return replace(
            self,
            micro_batch_tokens=400,
            loss_vocabulary=GPU_LOSS_VOCABULARY if is_gpu else self.loss_vocabulary,
            # Softer distributions and dropout make such a head gain less, and forget more.
            temperature=0.8,
            feature_weight=5.0,
            dropout=0.0,
            rate_factor=self.rate_factor * math.sqrt(REFERENCE_WIDTH / width),
            weight_decay=0.0,  # it would erase what the head knows of other text
        )


class _Loss(NamedTuple):
    """What the micro-batches of one step share."""

    ids: Any  # the tokens that are scored, sorted
    output: mx.array  # their rows of the output layer, over the temperature
    feature_weight: float
    depth: int
    rows: int


class Trainer:
    def __init__(
        self,
        head: TrainableHead,
        model: Teacher,
        examples: Sequence[ExampleSource],
        frequent_ids: Any,
        recipe: Recipe | None = None,
    ) -> None:
        """`frequent_ids` holds token ids, with the most frequent first."""
        self.head, self._model, self._examples = head, model, examples
        self._recipe = recipe = recipe or Recipe()
        self._frequent_ids = frequent_ids[: recipe.loss_vocabulary]
        self._ops = ops = model.operations
        self.steps = self.rows = 0
        optimizers: dict[str, Any] = {
            "input": Muon(ops, INPUT_RATE, recipe.weight_decay),
            "layer": Muon(ops, LAYER_RATE, recipe.weight_decay),
            "gain": Adam(GAIN_RATE, ADAM_BETAS, bias_correction=True),
            "bonus": Adam(BONUS_RATE, ADAM_BETAS, bias_correction=True),
            "adapter": Adam(ADAPTER_RATE, ADAM_BETAS, bias_correction=True),
        }
        kinds = set(map(_optimizer_for, self.parameters))
        self._optimizers = {kind: each for kind, each in optimizers.items() if kind in kinds}
        self._rates = {kind: float(each.learning_rate) for kind, each in self._optimizers.items()}
        mean_length = sum(len(e.tokens) for e in examples) / len(examples)
        self._batch_size = min(len(examples), max(1, round(recipe.batch_tokens / mean_length)))

    @property
    def parameters(self) -> Weights:
        return dict(tree_flatten(self.head.module.trainable_parameters()))

    @property
    def steps_per_epoch(self) -> int:
        return len(self._examples) // self._batch_size

    def state(self) -> Weights:
        """The weights, optimizer state and counters from which `restore` resumes training."""
        optimizers = {name: each.state for name, each in self._optimizers.items()}
        state = {"head": self.head.module.parameters(), "optimizers": optimizers}
        return dict(tree_flatten(state)) | {"counts": mx.array([self.steps, self.rows])}

    def restore(self, saved: Weights) -> None:
        state = tree_unflatten(list(saved.items()))
        self.head.module.update(state["head"])
        for name, optimizer in self._optimizers.items():
            optimizer.state = state["optimizers"][name]
        self.steps, self.rows = state["counts"].tolist()

    def step(self, progress: float) -> float:
        """Train on one batch, and return how often the first draft matched the target model.

        `progress` is the fraction of the training that has passed.
        """
        return finished(self.step_in_parts(progress))

    def step_in_parts(self, progress: float) -> Generator[None, None, float]:
        """`step`, which yields whenever it has evaluated a part of its graph."""
        examples = [source.read() for source in self._next_examples()]
        loss = self._loss_for(examples, progress)
        yield from _evaluate([loss.output])
        gradients: Weights = {}
        agreed, rows = 0, loss.rows
        for some in _micro_batches(examples, self._recipe.micro_batch_tokens):
            agreed += yield from self._add_gradients(gradients, some, loss)
        self.steps, self.rows = self.steps + 1, self.rows + rows
        warmup = min(1, self.steps / self._recipe.warmup_steps)
        yield from self._apply(gradients, self._recipe.rate_factor * warmup * (1 - progress))
        return agreed / rows

    def _next_examples(self) -> list[ExampleSource]:
        epoch, index = divmod(self.steps, self.steps_per_epoch)
        shuffled = random.Random(epoch).sample(self._examples, len(self._examples))
        return shuffled[index * self._batch_size : (index + 1) * self._batch_size]

    def _loss_for(self, examples: list[Example], progress: float) -> _Loss:
        ids = np.union1d(self._frequent_ids, np.concatenate([e.known_tokens for e in examples]))
        states = np.concatenate([e.states[e.prompt_length :, 0] for e in examples])
        variance = states.astype(np.float32).var(0).sum()
        output = self._ops.output_rows(self._model.target.output, mx.array(ids))
        return _Loss(
            ids=ids,
            output=output / self._recipe.temperature,
            feature_weight=float(2 * self._recipe.feature_weight / (variance + 1e-6)),
            depth=2 if progress >= self._recipe.multi_step_from else 1,
            rows=len(states),
        )

    def _add_gradients(
        self, sums: Weights, examples: list[Example], loss: _Loss
    ) -> Generator[None, None, int]:
        """Add the loss's gradients to `sums`, and count the first drafts that match the target's.

        With p the target model's distribution and q the head's, the loss has three terms:
        cross-entropy, -log sum(p q), and the squared error of the predicted hidden state.
        """
        module, matmul, softmax = self.head.module, self._ops.matmul, self._ops.softmax
        batch, output = make_batch(examples, self._model.target.embed), loss.output
        if self._recipe.dropout:
            batch = with_dropout(batch, self._recipe.dropout, seed=self.steps)
        levels, bonus = None, mx.array(0.0)
        if "copy_bonuses" in module:
            levels = np.concatenate([copy_levels(e, loss.ids) for e in examples])
            bonuses = to_numpy(module.copy_bonuses) / self._recipe.temperature
            bonus = mx.array(np.take(bonuses, levels))
        scores = matmul(batch.target_states, output, (False, True))
        teacher = softmax(scores) * (1 - AGREEMENT_SHARE)

        def surrogate(parameters: Any) -> tuple[mx.array, ...]:
            """A function that has the same gradient as the loss, and needs no logarithms."""
            module.update(parameters)
            total, stages = mx.array(0.0), list[mx.array]()
            for predicted in self.head.unroll(batch, loss.depth):
                fixed = mx.stop_gradient(predicted)
                logits = matmul(fixed, output, (False, True)) + bonus
                errors = softmax(logits) - teacher - AGREEMENT_SHARE * softmax(logits + scores)
                grad = matmul(errors, output) + loss.feature_weight * (fixed - batch.target_states)
                total += (predicted * mx.stop_gradient(grad)).sum() / (loss.rows * loss.depth)
                stages += [logits, errors, grad]
            return total, *stages

        (_, *stages), tree = mx.value_and_grad(surrogate)(module.trainable_parameters())
        yield from _evaluate([teacher, *stages])
        logits, errors = stages[:2]
        gradients = dict(tree_flatten(tree))
        if levels is not None:
            gradients["copy_bonuses"] = _sum_by_level(errors, levels) / loss.rows
        # From the output back to the input, so that each gradient adds little to the one before.
        for name in sorted(gradients, key=_distance_from_output):
            sums[name] = sums[name] + gradients.pop(name) if name in sums else gradients.pop(name)
            yield from _evaluate([sums[name]])
        return int(np.count_nonzero(np.asarray(logits).argmax(-1) == np.asarray(scores).argmax(-1)))

    def _apply(self, gradients: Weights, rate_factor: float) -> Iterator[None]:
        for kind, optimizer in self._optimizers.items():
            optimizer.learning_rate = self._rates[kind] * rate_factor
            own = [(name, g) for name, g in gradients.items() if _optimizer_for(name) == kind]
            optimizer.update(self.head.module, tree_unflatten(own))
        yield from _evaluate(list(self.state().values()))


def _evaluate(arrays: list[mx.array]) -> Iterator[None]:
    for array in arrays:
        mx.eval(array)
        yield


def _micro_batches(examples: list[Example], max_tokens: int) -> Iterator[list[Example]]:
    count = max(1, round(max_tokens * len(examples) / sum(len(e.tokens) for e in examples)))
    for start in range(0, len(examples), count):
        yield examples[start : start + count]


def _sum_by_level(errors: mx.array, levels: Any) -> mx.array:
    seen = np.flatnonzero(levels)  # level 0 keeps a bonus of 0
    sums = np.bincount(levels.ravel()[seen], np.asarray(errors).ravel()[seen], LEVELS)
    return mx.array(sums, mx.float32)


def _distance_from_output(name: str) -> int:
    parts = ("down_proj", "mlp", "post_attention", "o_proj", "self_attn", "layers", "fc")
    return next((index for index, part in enumerate(parts) if part in name), -1)


def _optimizer_for(name: str) -> str:
    if name == "copy_bonuses":
        return "bonus"
    if name.endswith(("lora_a", "lora_b")):
        return "adapter"
    if "norm" in name:
        return "gain"
    return "layer" if name.startswith("layers.") else "input"
