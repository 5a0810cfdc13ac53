"""A forged head on PyTorch. Its parameters have the names of mtplx's `HeadModule`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from recipes.target import Conversations, Target, rope_angles, rotate

MAX_MATCH_LENGTH = 6  # see mtplx/kernels/copies.py
INITIAL_COPY_BONUSES = (0.0, 0.2, 1.5, 2.4, 3.0, 3.4, 3.8, 4.5)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    """Qwen's: with norms of the queries and keys, and an output gate."""

    def __init__(self, width: int, heads: int, kv_heads: int, head_dim: int, eps: float) -> None:
        super().__init__()
        self._head_dim, self._group = head_dim, heads // kv_heads
        self.q_proj = _linear(width, 2 * heads * head_dim)
        self.k_proj, self.v_proj = (_linear(width, kv_heads * head_dim) for _ in range(2))
        self.q_norm, self.k_norm = nn.RMSNorm(head_dim, eps), nn.RMSNorm(head_dim, eps)
        self.o_proj = _linear(heads * head_dim, width)
        nn.init.zeros_(self.o_proj.weight)

    def forward(self, x: Tensor, angles: Tensor, cache: list[Tensor]) -> Tensor:
        """`cache` has the keys and values of the earlier draft steps, and gains this one's."""
        queries, gate = self.q_proj(x).unflatten(-1, (-1, 2 * self._head_dim)).chunk(2, dim=-1)
        keys, values = (
            p(x).unflatten(-1, (-1, self._head_dim)) for p in (self.k_proj, self.v_proj)
        )
        cos, sin = angles.cos()[:, :, None], angles.sin()[:, :, None]
        queries = rotate(self.q_norm(queries.float()), cos, sin).to(values.dtype)
        keys = rotate(self.k_norm(keys.float()), cos, sin).to(values.dtype)
        cache.append(torch.stack([keys, values]).repeat_interleave(self._group, dim=3))
        keys, values = torch.cat(cache, dim=2).transpose(2, 3)
        mask = _draft_mask(x.shape[1], len(cache) - 1, x.device)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, mask
        )
        return self.o_proj((attended.transpose(1, 2) * gate.sigmoid()).flatten(2))


def _draft_mask(rows: int, step: int, device: torch.device) -> Tensor:
    """A row sees the first step's entries up to where its draft began, and one per later step."""
    row = torch.arange(rows, device=device)
    seen = [row <= (row[:, None] - step).clamp(min=0)]
    seen += [row == row[:, None] - back for back in reversed(range(step))]
    return torch.cat(seen, dim=1)


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = _linear(width, inner), _linear(width, inner)
        self.down_proj = _linear(inner, width)
        nn.init.zeros_(self.down_proj.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, target: Target, kv_heads: int, mlp_width: int) -> None:
        super().__init__()
        config = target.config
        width, eps = config.hidden_size, config.rms_norm_eps
        heads = kv_heads * config.num_attention_heads // config.num_key_value_heads
        self.self_attn = Attention(width, heads, kv_heads, target.head_dim, eps)
        self.mlp = Mlp(width, mlp_width)
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)

    def forward(self, x: Tensor, angles: Tensor, cache: list[Tensor]) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), angles, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Head(nn.Module):
    def __init__(self, target: Target, kv_heads: int, mlp_width: int) -> None:
        super().__init__()
        self._target = target
        width, eps = target.config.hidden_size, target.config.rms_norm_eps
        self.pre_fc_norm_embedding = nn.RMSNorm(width, eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(width, eps)
        self.tap_norms = nn.ModuleList(nn.RMSNorm(width, eps) for _ in target.aux_layers)
        self.fc = _linear(2 * width, width)
        self.tap_fc = _linear(len(target.aux_layers) * width, width)
        self.layers = nn.ModuleList([Block(target, kv_heads, mlp_width)])
        self.norm = nn.RMSNorm(width, eps)
        self.copy_bonuses = nn.Parameter(torch.tensor(INITIAL_COPY_BONUSES))

    @torch.no_grad()
    def fit_norms(self, sample: Conversations) -> None:
        """Give every input the same scale, and the output that of the target's hidden state."""
        states = sample.states[sample.is_reply].float().unbind(1)
        embedded = self._target.embedding[sample.tokens[sample.is_reply]].float()
        norms = [self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, *self.tap_norms]
        for norm, x in zip(norms, [embedded, *states], strict=True):
            norm.weight.copy_((norm(x).square().mean(0) + 1e-3).rsqrt())
            norm.requires_grad_(False)
        self.norm.weight.copy_(states[0].square().mean(0).sqrt())

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, depth: int
    ) -> list[Tensor]:
        """The predicted hidden states at each draft step, as `TrainableHead.unroll` gives them.

        Each row has a token and the target's hidden states at the position before it.
        """
        target = self._target
        angles = rope_angles(positions, target.head_dim, target.config.rope_theta)
        embedded = self.pre_fc_norm_embedding(target.embedding[tokens].float())
        hidden, *aux_states = states.float().unbind(2)
        aux = [norm(x) for norm, x in zip(self.tap_norms, aux_states, strict=True)]
        outputs, cache = [], list[Tensor]()
        for step in range(depth):
            x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], dim=-1)).float()
            if step == 0:
                x = x + self.tap_fc(torch.cat(aux, dim=-1))
            outputs.append(self.norm(self.layers[0](x, angles, cache)))
            hidden = outputs[-1].roll(1, dims=1)  # each row continues the row before it
        return outputs


def copy_levels(tokens: Tensor, columns: Tensor, size: int) -> Tensor:
    """For the token after each position, the copy level of each of `size` scored tokens.

    `columns` has the place of each of `tokens` among those that are scored.
    """
    count, length = tokens.shape
    is_match = torch.ones(count, length, length, dtype=torch.bool, device=tokens.device).tril()
    levels = is_match.to(torch.uint8)  # [conversation, position, earlier position]
    padded = functional.pad(tokens, (MAX_MATCH_LENGTH, 0), value=-1)
    for back in range(MAX_MATCH_LENGTH):
        start = MAX_MATCH_LENGTH - back
        suffix, before = padded[:, start:][:, :length], padded[:, start - 1 :][:, :length]
        is_match &= suffix[:, :, None] == before[:, None, :]
        levels += is_match.to(torch.uint8)
    by_token = levels.new_zeros(count, length, size)
    return by_token.scatter_reduce_(2, columns[:, None].expand_as(levels), levels, "amax")
