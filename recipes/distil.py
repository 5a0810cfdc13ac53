"""The loss and the optimizers. They are those of mtplx/training/train.py, for a far longer run."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from recipes.head import Head, copy_levels
from recipes.target import Conversations, Target

TEMPERATURE = 0.8
STEP_WEIGHTS = (0.5, 0.3, 0.2)  # of each draft step in the loss
LOSS_VOCABULARY = 12_288  # the batch's own tokens, and the most frequent others
# The head must also work in contexts that are longer than these conversations. So some batches
# join several of them, and the position sometimes jumps between two turns.
JOINED_SHARE, NUM_JOINED = 0.2, 4
JUMP_SHARE, MAX_JUMP = 0.15, 3000
WARMUP_STEPS = 50


@dataclass(frozen=True)
class Settings:
    matrix_rate: float = 2e-3
    vector_rate: float = 3e-3
    weight_decay: float = 0.1
    agreement_share: float = 0.7  # of the loss on tokens; the rest is cross-entropy
    feature_weight: float = 1.0  # lower than in `mtplx forge`, which has far less data


def _token_losses(
    logits: Tensor, levels: Tensor, bonuses: Tensor, target_log_probs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """By row: the cross-entropy, -log sum(p q), and the greedy draft's column."""
    logits = logits.float()
    for level in range(1, len(bonuses)):  # indexing would have a far slower gradient
        logits = logits + torch.where(levels == level, bonuses[level], 0)
    log_probs = (logits / TEMPERATURE).log_softmax(-1)
    cross_entropy = -(target_log_probs.exp() * log_probs).sum(-1)
    return cross_entropy, -(target_log_probs + log_probs).logsumexp(-1), logits.argmax(-1)


class Distiller:
    def __init__(self, head: Head, target: Target, settings: Settings) -> None:
        self.head, self._target, self._settings, self._steps = head, target, settings, 0
        trained = [each for each in head.parameters() if each.requires_grad]
        matrices, vectors = ([p for p in trained if p.ndim == ndim] for ndim in (2, 1))
        self._optimizers = [
            torch.optim.Muon(
                matrices,
                settings.matrix_rate,
                settings.weight_decay,
                momentum=0.9,
                adjust_lr_fn="match_rms_adamw",
            ),
            torch.optim.Adam(vectors, settings.vector_rate, betas=(0.9, 0.95)),
        ]
        is_gpu = target.embedding.is_cuda
        self._token_losses = torch.compile(_token_losses, dynamic=False, disable=not is_gpu)

    def step(self, batch: Conversations, counts: Tensor, progress: float) -> Tensor:
        """Train on a batch, and return how often each draft step agreed with the target model.

        `counts` has each token's frequency, and `progress` is the share of training that is done.
        """
        embedding = self._target.embedding
        with torch.autocast(embedding.device.type, torch.bfloat16, enabled=embedding.is_cuda):
            loss, agreement = self._loss(batch, counts)
        loss.backward()
        self._steps += 1
        factor = min(1, self._steps / WARMUP_STEPS) * (1 - progress)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
            optimizer.step()
            optimizer.zero_grad()
        return agreement

    def _predict(self, batch: Conversations) -> list[Tensor]:
        """At each draft step, the hidden states as [conversations, length, width]."""
        count, length = batch.tokens.shape
        joined = NUM_JOINED if random.random() < JOINED_SHARE else 1
        tokens = batch.tokens.reshape(count // joined, -1)
        states = batch.states.roll(1, dims=1).reshape(*tokens.shape, *batch.states.shape[2:])
        jumps = (tokens == self._target.turn_start) & (torch.rand_like(tokens.float()) < JUMP_SHARE)
        positions = torch.where(jumps, torch.randint_like(tokens, 1, MAX_JUMP), 1).cumsum(1)
        # The first token has no hidden state before it, so the served head has no row for it.
        steps = self.head(tokens[:, 1:], states[:, 1:], positions[:, 1:], len(STEP_WEIGHTS))
        return [torch.cat([x[:, :1], x], dim=1).reshape(count, length, -1) for x in steps]

    def _loss(self, batch: Conversations, counts: Tensor) -> tuple[Tensor, Tensor]:
        settings, tokens = self._settings, batch.tokens
        ids = counts.index_fill(0, tokens.flatten(), torch.inf).topk(LOSS_VOCABULARY).indices
        column_of = torch.zeros_like(counts, dtype=torch.long)
        column_of[ids] = torch.arange(len(ids), device=ids.device)
        levels = copy_levels(tokens, column_of[tokens], len(ids))
        output, expected = self._target.embedding[ids], batch.states[:, :, 0]
        target_log_probs = ((expected @ output.T).float() / TEMPERATURE).log_softmax(-1)
        greedy = target_log_probs.argmax(-1)
        # A row is scored if the token that it drafts is in a reply.
        weights = batch.is_reply.roll(-1, dims=1).float()
        weights /= weights.sum().clamp(min=1)
        variance = expected.flatten(0, 1).float().var(0).sum()
        losses, agreements = [], []
        for step_weight, predicted in zip(STEP_WEIGHTS, self._predict(batch), strict=True):
            cross_entropy, disagreement, drafts = self._token_losses(
                predicted @ output.T, levels, self.head.copy_bonuses, target_log_probs
            )
            by_row = torch.lerp(cross_entropy, disagreement, settings.agreement_share)
            squared_error = (predicted - expected).square().sum(-1)
            by_row = by_row + settings.feature_weight * squared_error / variance
            losses.append(step_weight * (by_row * weights).sum())
            agreements.append(torch.where(drafts == greedy, weights, 0).sum())
        return torch.stack(losses).sum(), torch.stack(agreements)
