"""Distil the trunk into a head, within a time budget, resuming from the last checkpoint."""

import logging
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mtplx.forge.data import Example
from mtplx.forge.network import Batch, Network, Shape

log = logging.getLogger(__name__)

BATCH_EXAMPLES = 16
LOSS_VOCABULARY = 3072  # the most frequent tokens; each batch adds its own
LOSS_TEMPERATURE = 0.8
FEATURE_WEIGHT = 2.0
MATRIX_RATE, GAIN_RATE = 3e-3, 1e-2
WARMUP_STEPS = 10
WARM_START_RATE = 0.5
UNROLL_FROM = 0.6  # of the time: from then on the head also trains on its own output
CHECKPOINT_SECONDS = 60


class Muon(torch.optim.Optimizer):
    """Momentum made orthogonal. torch's own iterates in bfloat16, which crawls on most CPUs."""

    def __init__(self, matrices: list[Any], rate: float) -> None:
        super().__init__(matrices, {"lr": rate})

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.1), 0.9)
            tall = update.shape[0] > update.shape[1]
            x = (update.T if tall else update) / (update.norm() + 1e-12)
            for _ in range(5):  # Newton-Schulz, with the coefficients of Jordan et al.
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            step = group["lr"] * 0.2 * max(matrix.shape) ** 0.5  # as large as AdamW's
            matrix.mul_(1 - 0.1 * group["lr"]).sub_(x.T if tall else x, alpha=step)


def tokens_by_frequency(examples: list[Example], vocabulary: int) -> Any:
    """Token ids, the most used first. Low ids get a start, since BPE merges common text first."""
    used = np.concatenate([np.unique(e.tokens[e.prompt_length :]) for e in examples])
    prior = 10_000 / (np.arange(vocabulary) + 1000)
    return np.argsort(-(np.bincount(used, minlength=vocabulary) + prior), kind="stable")


def make_batch(examples: list[Example], embedding: Tensor) -> tuple[Batch, Tensor]:
    """The head's inputs, and the hidden states that it should predict."""
    lengths = [len(e.hidden) - 1 for e in examples]
    answer_lengths = [len(e.hidden) - int(e.prompt_length) + 1 for e in examples]
    ends = np.cumsum(lengths)
    answers = torch.cat([torch.arange(e - n, e) for e, n in zip(ends, answer_lengths, strict=True)])
    tokens = torch.tensor(np.concatenate([e.tokens[1:-1] for e in examples]))
    hidden = torch.tensor(np.concatenate([e.hidden[:-1] for e in examples])).float()
    wanted = torch.tensor(np.concatenate([e.hidden[1:] for e in examples]))[answers].float()
    positions = torch.cat([torch.arange(n) for n in lengths])
    return Batch(embedding[tokens], hidden, positions, lengths, answers, answer_lengths), wanted


class Trainer:
    def __init__(self, shape: Shape, examples: list[Example], embedding: Any, output: Any) -> None:
        """`embedding` and `output` are the trunk's, as [vocabulary, width]."""
        torch.manual_seed(0)
        torch.set_flush_denormal(True)  # tiny probabilities would slow every matmul
        self.network, self._examples = Network(shape), examples
        self._embedding, self._output = torch.from_numpy(embedding), torch.from_numpy(output)
        self._frequent = tokens_by_frequency(examples, len(output))[:LOSS_VOCABULARY]
        batch, wanted = make_batch(examples[:64], self._embedding)
        self._variance = wanted.var(0).mean()
        with torch.no_grad():  # start with every input feature at the same scale
            for norm, x in [
                (self.network.pre_fc_norm_embedding, batch.embedded),
                (self.network.pre_fc_norm_hidden, batch.hidden),
            ]:
                norm.weight.copy_(norm(x).square().mean(0).rsqrt())
            self.network.norm.weight.copy_(wanted.square().mean(0).sqrt())
        self._start: dict[str, Tensor] = {}
        parameters = list(self.network.parameters())
        self._optimizers = [
            Muon([p for p in parameters if p.ndim == 2], MATRIX_RATE),
            torch.optim.Adam([p for p in parameters if p.ndim == 1], GAIN_RATE, (0.9, 0.95)),
        ]

    def start_from(self, checkpoint: Path) -> None:
        """Go on from an earlier run's head, more gently than from nothing."""
        self._start = torch.load(checkpoint)[2][0]
        self.network.load_state_dict(self._start)
        for optimizer in self._optimizers:
            optimizer.defaults["lr"] *= WARM_START_RATE

    def weights(self) -> dict[str, Any]:
        """After a warm start, halfway back to it: each run has overfitted in its own direction."""
        trained = self.network.state_dict()
        return {n: w.lerp(self._start.get(n, w), 0.5).numpy() for n, w in trained.items()}

    def train(self, seconds: float, checkpoint: Path) -> None:
        parts: list[Any] = [self.network, *self._optimizers]
        step, spent = 0, 0.0
        if checkpoint.exists():
            step, spent, states = torch.load(checkpoint)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
        saved, agreement = spent, []
        while spent < seconds:
            started = time.monotonic()
            agreement.append(self._step(step, spent / seconds))
            step, spent = step + 1, spent + time.monotonic() - started
            if spent - saved > CHECKPOINT_SECONDS or spent >= seconds:
                partial = checkpoint.with_suffix(".partial")
                torch.save((step, spent, [part.state_dict() for part in parts]), partial)
                partial.replace(checkpoint)
                done, mean = 100 * spent / seconds, 100 * np.mean(agreement)
                log.info("Step %d, %.0f%% of the time: first drafts agree %.1f%%", step, done, mean)
                saved, agreement = spent, []

    def _examples_for(self, step: int) -> list[Example]:
        epoch, index = divmod(step, max(1, len(self._examples) // BATCH_EXAMPLES))
        order = random.Random(epoch).sample(self._examples, len(self._examples))
        return order[index * BATCH_EXAMPLES : (index + 1) * BATCH_EXAMPLES]

    def _step(self, step: int, progress: float) -> float:
        examples = self._examples_for(step)
        batch, wanted = make_batch(examples, self._embedding)
        ids = np.union1d(self._frequent, np.concatenate([e.tokens for e in examples]))
        output = self._output[ids].T / LOSS_TEMPERATURE
        teacher = (wanted @ output).softmax(-1)
        predictions = self.network(batch, 2 if progress >= UNROLL_FROM else 1)
        logits = [predicted @ output for predicted in predictions]
        losses = [
            functional.cross_entropy(scores, teacher)
            + FEATURE_WEIGHT * functional.mse_loss(predicted, wanted) / self._variance
            for scores, predicted in zip(logits, predictions, strict=True)
        ]
        torch.autograd.backward(torch.stack(losses).mean())
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        for optimizer in self._optimizers:
            share = min(1, (step + 1) / WARMUP_STEPS) * (1 - progress)
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * share
            with torch.no_grad():
                optimizer.step()
            optimizer.zero_grad()
        return float((logits[0].argmax(-1) == teacher.argmax(-1)).float().mean())
