"""What a drafter asks of a head, and the head that Qwen, GLM, DeepSeek and ours all have."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mtplx.kernels import Backend
from mtplx.kernels.copies import LEVELS
from mtplx.kernels.interface import Cache, Layer, Span
from mtplx.models.files.checkpoint import HeadSource, text_config
from mtplx.models.layers.attention import AttentionLayer, attention_layer
from mtplx.models.layers.caches import ModelCache
from mtplx.models.target import HiddenStates, Target
from mtplx.models.weights import Weights, load_strictly, stack_experts
from mtplx.types import MTP, ModelError

DELTA_ENCODINGS = ("delta", "delta_plus_one", "mlx_delta")
# A head records these of its trunk, and is refused where they differ.
TARGET_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_CONTRACT = {
    "concat_order": ("embedding_hidden", "hidden_embedding"),
    "base_hidden_variant": ("post_norm", "pre_norm"),
    "hidden_variant": ("post_norm", "pre_norm"),
}


class Step(NamedTuple):
    """A head's result for the last row of each span."""

    logits: mx.array  # [spans, vocabulary], or [spans, block, vocabulary]
    state: mx.array  # stands in for the trunk's hidden state at the next step
    output_input: mx.array | None = None  # what the logits came from, if by the trunk's own layer


class Head(ABC):
    """Reads each token beside the trunk's state before it, and predicts the token after."""

    kind: str = MTP
    block: int = 0  # how many tokens one step drafts at once, if it does not chain
    first_token: int = 1  # the first token has no state before it
    taps: tuple[int, ...] = ()  # trunk layers whose output it reads
    vocabulary: mx.array | None = None  # the common tokens, where it drafts from those alone
    copy_bonuses: mx.array | None = None  # for a head with a vocabulary; see kernels/copies.py

    @abstractmethod
    def new_cache(self, trunk: ModelCache) -> Cache: ...

    def read(self, features: HiddenStates) -> mx.array:
        """The trunk's states, as this head takes them."""
        return features.tapped(self.taps) if self.taps else features.hidden

    @abstractmethod
    def fill(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> None:
        """Extend the caches, and predict nothing."""

    @abstractmethod
    def step(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> Step: ...


def last_rows(x: mx.array, spans: Sequence[Span]) -> mx.array:
    if len(x) == len(spans):
        return x
    return x[-1:] if len(spans) == 1 else x[mx.array(list(accumulate(s.rows for s in spans))) - 1]


class HeadModule(nn.Module):
    def __init__(self, block: Any, width: int, eps: float, taps: int = 0) -> None:
        super().__init__()
        if taps:
            self.tap_norms = [nn.RMSNorm(width, eps) for _ in range(taps)]
            self.tap_fc = nn.Linear(taps * width, width, bias=False)
        self.pre_fc_norm_embedding = nn.RMSNorm(width, eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(width, eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = [block]
        self.norm = nn.RMSNorm(width, eps)

    def halves(self, embedded: mx.array, states: mx.array) -> mx.array:
        """What `fc` reads. Backends have faster forms of it in `head_input`."""
        normed = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)]
        return mx.concatenate(normed, axis=-1)

    def from_taps(self, taps: Sequence[mx.array]) -> mx.array:
        """Added to `fc`'s output where the trunk's own states are at hand."""
        normed = [norm(tap) for norm, tap in zip(self.tap_norms, taps, strict=True)]
        added: mx.array = self.tap_fc(mx.concatenate(normed, axis=-1))
        return added


def norm_encoding(source: HeadSource, weights: Weights) -> tuple[str, str]:
    """Whether norms hold the gain ("absolute") or one less ("delta"), and how we know."""
    declared = source.declared.get("mtplx_mtp_norm_encoding")
    if declared := str(declared or source.declared.get("mtp_norm_encoding") or "").lower():
        if declared not in (*DELTA_ENCODINGS, "absolute"):
            raise ModelError(
                f"{source.name} declares the norm encoding {declared!r}. Use absolute or delta."
            )
        return "absolute" if declared == "absolute" else "delta", "declared"
    if any(".enorm." in name for name in source.names):
        return "absolute", "DeepSeek's layout"
    if source.config.get("model_type") == "qwen3_5_mtp" and "fc.weight" in source.names:
        return "absolute", "standalone MLX head"

    def means(*parts: str) -> list[float]:
        found = [w for name, w in weights.items() if any(part in name for part in parts)]
        return [float(w.astype(mx.float32).mean()) for w in found] or [1.0]

    # Measured on real heads: query and key gains average 0.74 as stored and 1.73 or more shifted.
    raw = max(means("q_norm", "k_norm")) < 1.25 and min(means("layernorm", "pre_fc_norm")) < 0.5
    return "delta" if raw else "absolute", "judged from the values"


def _contract(source: HeadSource) -> dict[str, bool]:
    """Which of the wiring choices that upstream's packs may declare differ from Qwen's own."""
    declared = (
        source.declared.get("mtplx_mtp_contract") or source.declared.get("mtp_contract") or {}
    )
    for key, known in _CONTRACT.items():
        if declared.get(key, known[0]) not in known:
            raise ModelError(f"{source.name} asks for {key} {declared[key]!r}, not one of {known}.")
    return {key: declared.get(key) == known[1] for key, known in _CONTRACT.items()}


def check_target(source: HeadSource, args: Any) -> None:
    recorded = source.declared.get("trunk_config")
    made_for = json.loads(recorded) if recorded else text_config(source.config)
    for key in TARGET_KEYS:
        if made_for.get(key, getattr(args, key)) != getattr(args, key):
            raise ModelError(
                f"The head in {source.name} was made for another model: its {key} is "
                f"{made_for[key]}, and this model's is {getattr(args, key)}."
            )


def _early_layers(source: HeadSource, layers: int) -> tuple[int, ...]:
    """The trunk's layers that a forged head reads besides the last."""
    stated = str(source.declared.get("mtplx_taps", "")).split()
    if not all(word.isdecimal() and int(word) < layers for word in stated):
        raise ModelError(f"The head in {source.name} reads layers that this model lacks.")
    return tuple(map(int, stated))


class MtpHead(Head):
    """A projection of the token and the state before it, then one decoder layer."""

    def __init__(
        self,
        source: HeadSource,
        weights: Weights,
        block: Any,
        target: Target,
        backend: Backend,
        bits: int | None,
        layer: Callable[[], Layer] | None = None,
    ) -> None:
        """`block` is empty. `layer` makes what runs it once it is loaded, if it is not Qwen's."""
        args = target.model.args
        check_target(source, args)
        changed = _contract(source)
        self._hidden_first = changed["concat_order"]
        self._feeds_back_pre_norm = changed["hidden_variant"]
        self.taps = (len(target.layers) - 1,) if changed["base_hidden_variant"] else ()
        self._early = _early_layers(source, len(target.layers))
        self.taps += self._early
        self.vocabulary = weights.pop("draft_vocab", None)
        self.copy_bonuses = weights.pop("copy_bonuses", None)
        self._check_extras(source.name, args.vocab_size)
        if norm_encoding(source, weights)[0] == "delta":
            weights |= {n: w.astype(mx.float32) + 1 for n, w in weights.items() if "norm" in n}
        self.module = HeadModule(block, args.hidden_size, args.rms_norm_eps, len(self._early))
        weights = stack_experts(weights, args.hidden_size)
        load_strictly(self.module, weights, target.dtype, f"The head in {source.name}")
        backend.prepare(self.module, bits)
        self._layer = layer() if layer else attention_layer(block, backend, gated=True)
        if isinstance(self._layer, AttentionLayer):
            self._layer.compile(backend)
        self._backend, self._target = backend, target

    def _check_extras(self, name: str, vocabulary_size: int) -> None:
        """Reading them also evaluates them, so that another thread may use them."""
        listed, bonuses = self.vocabulary, self.copy_bonuses
        if listed is not None and not 0 <= listed.min() <= listed.max() < vocabulary_size:
            raise ModelError(f"The head in {name} drafts tokens that this model lacks.")
        if bonuses is not None and (bonuses.shape != (LEVELS,) or not mx.isfinite(bonuses).all()):
            raise ModelError(f"The head in {name} needs {LEVELS} numbers as its copy_bonuses.")

    def new_cache(self, trunk: ModelCache) -> Cache:
        return self._layer.new_cache()

    def read(self, features: HiddenStates) -> mx.array:
        if not self._early:
            return super().read(features)
        return mx.concatenate([features.hidden, *map(features.taps.__getitem__, self._early)], -1)

    def _join(self, tokens: mx.array, states: mx.array) -> mx.array:
        module, embedding = self.module, self._target.model.model.embed_tokens
        parts = states.shape[1] // module.norm.weight.size  # its own states come without taps
        states, *taps = mx.split(states, parts, axis=-1) if parts > 1 else [states]
        norms = module.pre_fc_norm_embedding, module.pre_fc_norm_hidden
        halves = self._backend.head_input(tokens, states, embedding, *norms)
        if self._hidden_first:
            halves = mx.roll(halves, states.shape[1], axis=-1)
        joined: mx.array = module.fc(halves)
        return joined + module.from_taps(taps) if taps else joined

    def fill(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> None:
        self._layer.fill(self._join(tokens, states), spans)

    def step(self, tokens: mx.array, states: mx.array, spans: Sequence[Span]) -> Step:
        x = last_rows(self._layer(self._join(tokens, states), spans), spans)
        normed = self.module.norm(x)
        return Step(self._target.logits(normed), x if self._feeds_back_pre_norm else normed, normed)
