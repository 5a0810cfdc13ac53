"""SmolLM2 on PyTorch, writing thousands of conversations at once.

All conversations are at the same position in every step, and a prompt's tokens are fed in like
sampled ones. So there is no prefill, padding or mask. A conversation goes on after its first reply,
with the model writing the user's turns too.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

REPLY_TEMPERATURES = (0.1, 0.4, 0.7)  # as in `mtplx forge`
REQUEST_TEMPERATURE = 1.0
TOP_K = 64


class Conversations(NamedTuple):
    tokens: Tensor  # [conversations, length]
    is_reply: Tensor  # [conversations, length]
    # The final hidden state, then the auxiliary ones, which are normalised.
    states: Tensor  # [conversations, length, 1 + aux layers, width]

    def select(self, rows: Tensor) -> "Conversations":
        return Conversations(*(part[rows] for part in self))


def rope_angles(positions: Tensor, head_dim: int, theta: float) -> Tensor:
    exponents = torch.arange(0, head_dim, 2, device=positions.device) / head_dim
    return positions[..., None].float() * theta**-exponents


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Target:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
        self.head_dim = getattr(
            config, "head_dim", config.hidden_size // config.num_attention_heads
        )
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.turn_start, self._assistant = self.tokenizer.encode("<|im_start|>assistant").ids[:2]
        # The layers that `mtplx forge` chooses.
        self.aux_layers = [round(config.num_hidden_layers * share) - 1 for share in (0.5, 0.75)]
        stored = load_file(folder / "model.safetensors", device=str(device))

        def joined(prefix: str, *names: str) -> Tensor:
            return torch.cat([stored[f"model.{prefix}{name}.weight"] for name in names]).to(dtype)

        self.embedding = joined("", "embed_tokens")  # it is the output layer too
        self._final_gain = joined("", "norm").float()
        self._layers = [
            SimpleNamespace(
                attention_gain=joined(f"layers.{i}.", "input_layernorm").float(),
                qkv=joined(f"layers.{i}.self_attn.", "q_proj", "k_proj", "v_proj"),
                out=joined(f"layers.{i}.self_attn.", "o_proj"),
                mlp_gain=joined(f"layers.{i}.", "post_attention_layernorm").float(),
                gate_up=joined(f"layers.{i}.mlp.", "gate_proj", "up_proj"),
                down=joined(f"layers.{i}.mlp.", "down_proj"),
            )
            for i in range(config.num_hidden_layers)
        ]

    def _norm(self, x: Tensor, gain: Tensor | None = None) -> Tensor:
        normed = functional.rms_norm(x, x.shape[-1:], gain, self.config.rms_norm_eps)
        return normed.to(self.embedding.dtype)

    def _step(self, tokens: Tensor, position: int, cache: list[Tensor]) -> Tensor:
        """The hidden states after one more token, as [conversations, 1 + aux layers, width]."""
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        angles = rope_angles(tokens.new_full((), position), self.head_dim, self.config.rope_theta)
        cos, sin = angles.cos().to(self.embedding.dtype), angles.sin().to(self.embedding.dtype)
        x, aux_states = self.embedding[tokens].float(), []
        for index, (layer, (keys, values)) in enumerate(zip(self._layers, cache, strict=True)):
            qkv = self._norm(x, layer.attention_gain) @ layer.qkv.T
            qkv = qkv.unflatten(-1, (-1, self.head_dim))
            rotated = rotate(qkv[:, : heads + kv_heads], cos, sin)
            keys[:, :, position], values[:, :, position] = rotated[:, heads:], qkv[:, -kv_heads:]
            # Grouped-query attention: a KV head's queries are laid along the length axis.
            queries, end = rotated[:, :heads].unflatten(1, (kv_heads, -1)), position + 1
            attended = functional.scaled_dot_product_attention(
                queries, keys[:, :, :end], values[:, :, :end]
            )
            x += attended.flatten(1) @ layer.out.T
            gate, up = (self._norm(x, layer.mlp_gain) @ layer.gate_up.T).chunk(2, dim=-1)
            x += (functional.silu(gate) * up) @ layer.down.T
            if index in self.aux_layers:
                aux_states.append(self._norm(x))
        return torch.stack([self._norm(x, self._final_gain), *aux_states], dim=1)

    def _sample(self, hidden: Tensor, temperatures: Tensor) -> Tensor:
        logits, ids = (hidden @ self.embedding.T).topk(TOP_K, sorted=False)
        noise = -torch.empty_like(logits, dtype=torch.float32).exponential_().log()
        chosen = (logits + temperatures[:, None] * noise).argmax(-1, keepdim=True)
        return ids.gather(-1, chosen).squeeze(-1)

    @torch.no_grad()
    @sdpa_kernel(SDPBackend.FLASH_ATTENTION)  # cuDNN's would be compiled again for each length
    def converse(self, prompts: list[list[int]], length: int) -> Conversations:
        """Continue each prompt to `length` tokens."""
        config, count, device = self.config, len(prompts), self.embedding.device
        tokens = torch.tensor([(p + [-1] * length)[:length] for p in prompts], device=device)
        is_reply = torch.zeros_like(tokens, dtype=torch.bool)
        states = self.embedding.new_empty(
            count, length, 1 + len(self.aux_layers), config.hidden_size
        )
        cache_shape = (2, count, config.num_key_value_heads, length, self.head_dim)
        cache = [self.embedding.new_empty(cache_shape) for _ in self._layers]
        choices = torch.tensor(REPLY_TEMPERATURES, device=device)
        reply_temperatures = choices[torch.randint(len(choices), (count,), device=device)]
        in_reply = torch.zeros(count, dtype=torch.bool, device=device)
        for position in range(length):
            states[:, position] = self._step(tokens[:, position], position, cache)
            if position + 1 == length:
                break
            # A turn's first token names its role.
            is_role = tokens[:, max(0, position - 1)] == self.turn_start
            in_reply = torch.where(is_role, tokens[:, position] == self._assistant, in_reply)
            temperatures = torch.where(in_reply, reply_temperatures, REQUEST_TEMPERATURE)
            sampled = self._sample(states[:, position, 0], temperatures)
            is_open = tokens[:, position + 1] < 0
            tokens[:, position + 1] = torch.where(is_open, sampled, tokens[:, position + 1])
            is_reply[:, position + 1] = in_reply & is_open
            in_reply &= tokens[:, position + 1] != config.eos_token_id
        return Conversations(tokens, is_reply, states)
