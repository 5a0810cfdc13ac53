"""The head in torch, for training. Its parameter names are those of models/head.py."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Shape(NamedTuple):
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float
    eps: float


class Batch(NamedTuple):
    """Examples laid end to end. Row i pairs a hidden state with the token after it."""

    embedded: Tensor  # [rows, width]
    hidden: Tensor  # [rows, width]
    positions: Tensor  # [rows]
    lengths: list[int]
    answers: Tensor  # the rows that predict part of an answer: the last ones of each example
    answer_lengths: list[int]


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.q_proj = _linear(shape.width, 2 * shape.heads * shape.head_dim)
        self.k_proj = _linear(shape.width, shape.kv_heads * shape.head_dim)
        self.v_proj = _linear(shape.width, shape.kv_heads * shape.head_dim)
        self.o_proj = _linear(shape.heads * shape.head_dim, shape.width)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.eps)
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.eps)
        nn.init.zeros_(self.o_proj.weight)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        dim = self.shape.head_dim
        angles = positions[:, None, None] * self.shape.rope_theta ** (
            -torch.arange(0, dim, 2) / dim
        )
        (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def entries(self, x: Tensor, positions: Tensor) -> Tensor:
        """Keys beside values, as [rows, kv_heads, 2 * head_dim]."""
        keys, values = (
            p(x).unflatten(-1, (self.shape.kv_heads, -1)) for p in (self.k_proj, self.v_proj)
        )
        return torch.cat([self._rotate(self.k_norm(keys), positions), values], -1)

    def forward(self, x: Tensor, batch: Batch, steps: list[Tensor]) -> Tensor:
        """Attend as a drafting head does: to true entries, then to its own chain, one a step."""
        queries, gate = self.q_proj(x).unflatten(-1, (self.shape.heads, -1)).chunk(2, -1)
        queries = self._rotate(self.q_norm(queries), batch.positions[batch.answers])
        chained = [entries.split(batch.answer_lengths) for entries in steps[1:]]
        mixed = []
        for q, true, *chain in zip(
            queries.split(batch.answer_lengths),
            steps[0].split(batch.lengths),
            *chained,
            strict=True,
        ):
            rows, depth = torch.arange(len(q))[:, None], len(chain)
            masks = [torch.arange(len(true)) <= rows + len(true) - len(q) - depth]
            masks += [rows - back == rows.T for back in reversed(range(depth))]
            keys, values = torch.cat([true, *chain]).transpose(0, 1)[None].chunk(2, -1)
            out = functional.scaled_dot_product_attention(
                q.transpose(0, 1)[None], keys, values, torch.cat(masks, -1), enable_gqa=True
            )
            mixed.append(out[0].transpose(0, 1))
        projected: Tensor = self.o_proj((torch.cat(mixed) * gate.sigmoid()).flatten(1))
        return projected


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = _linear(shape.width, shape.mlp_width)
        self.up_proj = _linear(shape.width, shape.mlp_width)
        self.down_proj = _linear(shape.mlp_width, shape.width)
        nn.init.zeros_(self.down_proj.weight)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(shape), Mlp(shape)
        self.input_layernorm = nn.RMSNorm(shape.width, shape.eps)
        self.post_attention_layernorm = nn.RMSNorm(shape.width, shape.eps)


class Network(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = nn.RMSNorm(shape.width, shape.eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(shape.width, shape.eps)
        self.fc = _linear(2 * shape.width, shape.width)
        self.layers = nn.ModuleList([Block(shape)])
        self.norm = nn.RMSNorm(shape.width, shape.eps)

    def forward(self, batch: Batch, depth: int) -> list[Tensor]:
        """For each draft depth, the predicted next hidden state at every answer row."""
        block = self.layers[0]
        assert isinstance(block, Block)
        embedded, hidden, positions = batch.embedded, batch.hidden, batch.positions
        steps: list[Tensor] = []
        outputs: list[Tensor] = []
        for step in range(depth):
            joined = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
            x = self.fc(torch.cat(joined, -1))
            normed = block.input_layernorm(x)
            steps.append(block.self_attn.entries(normed, positions))
            if step == 0:  # prompt rows only supply keys and values
                x, normed, embedded, hidden, positions = (
                    t[batch.answers] for t in (x, normed, embedded, hidden, positions)
                )
            x = x + block.self_attn(normed, batch, steps)
            outputs.append(self.norm(x + block.mlp(block.post_attention_layernorm(x))))
            # Each row goes on from the row before it; an answer's first has only the true state.
            first = positions.roll(1) != positions - 1
            hidden = torch.where(first[:, None], hidden, outputs[-1].roll(1, 0))
        return outputs
