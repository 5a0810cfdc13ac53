"""From a model's name to weights in memory."""

import logging
from dataclasses import dataclass
from typing import Any

from mlx_lm.utils import load_model

from mtplx.kernels import Backend
from mtplx.machine import GIB, Machine
from mtplx.models import converted, sharding
from mtplx.models.families import family_for
from mtplx.models.families.qwen import check_release
from mtplx.models.files import hub
from mtplx.models.files.checkpoint import Checkpoint, Config, HeadSource, fingerprint
from mtplx.models.files.packs import Pack, all_packs
from mtplx.models.heads import dflash
from mtplx.models.heads.draft_model import DraftModel, check_vocabulary
from mtplx.models.heads.mtp import Head
from mtplx.models.target import Target
from mtplx.models.tokenizer import Tokenizer
from mtplx.types import DFLASH, MAX_DEPTH, MAX_DRAFTS, MTP, SIMPLE, ModelError

log = logging.getLogger(__name__)

DEFAULT_DEPTH_MAX = 3
HEAD_BITS = 8  # users report 4-bit heads of some families losing nearly all acceptance
WORKING_MEMORY = GIB  # beyond the weights, the least that a short conversation needs
FALLBACK_CONTEXT = 4096


def is_quantized(config: Config) -> bool:
    return any(key in config for key in ("quantization", "quantization_config"))


def memory_needed(config: Config, stored_bytes: int, bits: int | None) -> int:
    """Weights that we quantize are taken to be stored in 16 bits."""
    shrink = (bits + 0.5) / 16 if bits and not is_quantized(config) else 1
    return int(stored_bytes * shrink) + WORKING_MEMORY


@dataclass(frozen=True)
class ModelFiles:
    """A model whose files are here but not yet in memory, and the defaults that they set."""

    pack: Pack
    checkpoint: Checkpoint
    head: HeadSource | None
    draft_model: Checkpoint | None  # --head named a whole model
    bits: int | None
    trust_remote_code: bool = False

    @property
    def head_kind(self) -> str | None:
        if self.head:
            return DFLASH if "dflash_config" in self.head.config else MTP
        return SIMPLE if self.draft_model else None

    @property
    def depth_max(self) -> int:
        """The pack's cap is for its MTP head; other drafters have none but their own."""
        if self.head and self.head_kind == DFLASH:
            return min(MAX_DRAFTS, dflash.block_size(self.head.config) - 1)
        return MAX_DEPTH if self.draft_model else self._depth("mtp_depth_max", DEFAULT_DEPTH_MAX)

    @property
    def depth_default(self) -> int:
        return min(self.depth_max, self._depth("mtp_depth_default", DEFAULT_DEPTH_MAX))

    def _depth(self, key: str, otherwise: int) -> int:
        stated = getattr(self.pack.file, key), self.checkpoint.runtime.get(key), otherwise
        return next(int(depth) for depth in stated if depth is not None)

    @property
    def sampling(self) -> dict[str, Any]:
        """The pack's, over upstream's runtime file's, over the model's own."""
        stated = {**self.checkpoint.generation, **(self.checkpoint.runtime.get("sampler") or {})}
        own = {
            k: stated[k]
            for k in type(self.pack.file.sampling).model_fields
            if stated.get(k) is not None
        }
        return own | self.pack.file.sampling.model_dump(exclude_none=True)

    @property
    def context_window(self) -> int:
        config = self.checkpoint.text_config
        keys = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length")
        return next((int(config[key]) for key in keys if config.get(key)), FALLBACK_CONTEXT)

    @property
    def quantization(self) -> str:
        stored = self.checkpoint.config.get("quantization")
        bits = stored.get("bits") if stored else self.bits
        return f"{bits}-bit" if bits else "none"

    @property
    def head_revision(self) -> str:
        if self.draft_model:
            return self.draft_model.revision
        return fingerprint(self.head.files) if self.head else "none"

    def no_head(self) -> str:
        why = family_for(self.checkpoint.config).why_no_head(self.checkpoint)
        return f"{self.pack.name} has no MTP head. {why}"


@dataclass(frozen=True)
class LoadedModel:
    target: Target
    tokenizer: Tokenizer
    backend: Backend
    vocabulary_size: int
    head: Head | None = None
    ranks: int = 1


def locate(
    pack: Pack,
    machine: Machine,
    head: str | None = None,
    quantize: str | None = None,
    trust_remote_code: bool = False,
    must_fit: bool = True,
) -> ModelFiles:
    """Find or download a pack's files. What cannot run here is refused before it is downloaded."""
    quantize = quantize or pack.file.quantize
    bits = None if quantize == "none" else int(quantize)
    trunk, head = pack.trunk(machine), _head_location(head, machine) if head else pack.head

    def approve(config: Config, stored_bytes: int) -> None:
        if must_fit:
            _check_fit(
                pack.name, memory_needed(config, stored_bytes // machine.ranks, bits), machine
            )
        _check_architecture(trunk, config, trust_remote_code)

    if pack.file.download_gb and not hub.find_local(trunk) and must_fit:
        _check_fit(
            pack.name, int(pack.file.download_gb * 1e9 / machine.ranks) + WORKING_MEMORY, machine
        )
    checkpoint = Checkpoint(hub.fetch(trunk, approve, trust_remote_code), trunk)
    approve(checkpoint.config, sum(path.stat().st_size for path in checkpoint.shards()))
    source, draft_model = None, None
    if machine.rank:
        pass  # only rank 0 drafts
    elif not head:
        source = family_for(checkpoint.config).find_head(checkpoint)
    else:
        source, draft_model = _separate_head(head, checkpoint)
    return ModelFiles(pack, checkpoint, source, draft_model, bits, trust_remote_code)


def _separate_head(name: str, trunk: Checkpoint) -> tuple[HeadSource | None, Checkpoint | None]:
    """A head, or else a whole model to draft with."""
    converts = family_for(trunk.config).converts_heads
    if converts and (kept := converted.find(name)):
        return kept, None
    other = Checkpoint(hub.fetch_head(name, trunk.config), name)
    if other.is_whole_model(trunk):
        return None, other
    check_release(trunk.name, name)
    source = other.as_head()
    original = converts and other.model_type == trunk.model_type and not source.bits
    return converted.convert(source) if original else source, None


def _head_location(head: str, machine: Machine) -> str:
    """A pack's name stands for its trunk, as a drafting model; a pack's folder, for its head."""
    named = next((pack for pack in all_packs() if head.lower() in pack.names), None)
    return named.trunk(machine) if named else head


def _check_fit(name: str, needed: int, machine: Machine) -> None:
    if needed > machine.usable_memory:
        raise ModelError(
            f"{name} needs at least {needed / GIB:.1f} GiB of memory, and this machine can give a "
            f"model {machine.usable_memory / GIB:.1f}. Choose a smaller one from `mtplx models`, "
            "or share it between more machines (docs/clusters.md)."
        )


def _check_architecture(name: str, config: Config, trust_remote_code: bool) -> None:
    if config.get("model_file"):
        if not trust_remote_code:
            raise ModelError(
                f"{name} runs its own Python code. If you trust it, add --trust-remote-code."
            )
    elif config:
        try:
            family_for(config).classes(dict(config))
        except (ValueError, KeyError) as error:
            raise ModelError(
                f"{name} is of the type {config.get('model_type')!r}, which mlx-lm cannot run."
            ) from error


def load_target(
    checkpoint: Checkpoint,
    backend: Backend,
    bits: int | None,
    kv_bits: int | None = None,
    trust_remote_code: bool = False,
    group: Any = None,
) -> Target:
    """With a `group` of ranks, this rank's share."""
    family = family_for(checkpoint.config)
    try:
        model, config = load_model(
            checkpoint.folder,
            lazy=True,
            get_model_classes=family.classes,
            trust_remote_code=trust_remote_code,
        )
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ModelError(f"{checkpoint.name} does not match its config.json: {cause}") from error
    identity = checkpoint.identity
    if group:
        if not (family.model_types and hasattr(model, "shard")):
            raise ModelError(f"Models of the type {checkpoint.model_type} cannot be split up.")
        sharding.shard(model, group, checkpoint.name)
        identity += f"{group.rank()} of {group.size()}"
    # In a quantized checkpoint, whatever is still a float was left so on purpose.
    backend.prepare(model, None if "quantization" in config else bits, identity)
    return family.target(model, backend, kv_bits)


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Tokenizer:
    ends = []
    for config in (checkpoint.config, checkpoint.text_config, checkpoint.generation):
        stated = config.get("eos_token_id")
        ends += stated if isinstance(stated, list) else [] if stated is None else [stated]
    return Tokenizer.load(checkpoint.folder, ends, trust_remote_code)


def load(
    files: ModelFiles, backend: Backend, kv_bits: int | None = None, group: Any = None
) -> LoadedModel:
    checkpoint, trusted = files.checkpoint, files.trust_remote_code
    tokenizer = load_tokenizer(checkpoint, trusted)
    if small := files.draft_model:
        check_vocabulary(tokenizer, load_tokenizer(small, trusted), small.name)
    target = load_target(checkpoint, backend, files.bits, kv_bits, trusted, group)
    size = int(checkpoint.text_config.get("vocab_size") or len(tokenizer.wrapped))
    bits = files.bits and HEAD_BITS
    head: Head | None = None
    if small:
        head = DraftModel(load_target(small, backend, bits, None, trusted), size)
    elif source := files.head:
        if any(name.endswith(".scales") for name in source.names):
            bits = None  # a published quantization is used as it is
        build = dflash.DFlash if files.head_kind == DFLASH else family_for(checkpoint.config).head
        head = build(source, target, backend, bits)
    return LoadedModel(target, tokenizer, backend, size, head, group.size() if group else 1)
