"""A disk cache of MTP heads, extracted from their original checkpoints and quantized to int8.

These are never evicted, because the user may have deleted the original checkpoint.
"""

import json
import logging
from pathlib import Path

import mlx.core as mx

from mtplx.cache_store import CacheStore, cache_key
from mtplx.models.families import family_for
from mtplx.models.files import hub
from mtplx.models.files.checkpoint import HEAD_FORMAT, Checkpoint, HeadSource, fingerprint, stamp
from mtplx.models.weights import Weights, quantize
from mtplx.paths import cache_folder
from mtplx.types import ConfigError, ModelError

log = logging.getLogger(__name__)

WEIGHTS_FILE = "mtp.safetensors"
ORIGINAL_KEY = "mtplx_original"  # in its metadata: a fingerprint of each shard that it came from


def _store_for(name: str) -> CacheStore:
    """The folder for the head of a Hub id, a local folder or a local file.

    A Hub model is keyed by its id alone, so its head is found after the original is deleted.
    Local files may change, so they are keyed by their stamps.
    """
    path = Path(name).expanduser()
    folder = path if path.is_dir() else path.parent
    weights = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    files = [*weights, folder / "config.json"] if any(map(Path.is_file, weights)) else []
    stamps = [stamp(file) for file in files if file.is_file()]
    key = cache_key(repr(stamps or name.lower()))
    return CacheStore(cache_folder() / "heads" / f"{HEAD_FORMAT}-{key}", capacity=None)


def find(name: str) -> HeadSource | None:
    """The head that was converted from the checkpoint `name`, if there is a readable one."""
    store = _store_for(name)
    try:
        if not store.path(WEIGHTS_FILE).exists():
            return None
        head = Checkpoint(store.folder, name).as_head()
        return None if _original_has_changed(head) else head
    except (ModelError, ConfigError, OSError, ValueError) as error:
        log.warning("Converting the head again: %s", error)
        return None


def _original_has_changed(head: HeadSource) -> bool:
    """Whether the Hub's cache now holds other versions of the shards that `head` was made from."""
    recorded = json.loads(head.declared.get(ORIGINAL_KEY, "{}"))
    cached = {file: hub.cached_file(head.name, file) for file in recorded}
    return any(path and fingerprint([path]) != recorded[file] for file, path in cached.items())


def convert(source: HeadSource) -> HeadSource:
    """Quantize a head and cache it. If it cannot be written, return the original."""
    store, tensors = _store_for(source.name), Weights()
    log.info("Converting the head in %s to int8 (once)", source.name)
    for name, tensor in family_for(source.config).head_weights(source, source.config).items():
        # Routers are small, and mlx-lm has no quantized form of them.
        quantizable = tensor.ndim > 1 and not name.endswith("mlp.gate.weight")
        parts = quantize(name, tensor, 8) if quantizable else {name: tensor}
        mx.eval(parts)  # one at a time, or the floats would all be in memory together
        tensors |= {f"mtp.{inner}": part for inner, part in parts.items()}
    config = {key: value for key, value in source.config.items() if key != "quantization_config"}
    metadata = {"mtplx_head_format": str(HEAD_FORMAT), "mtp_norm_encoding": "absolute"}
    metadata[ORIGINAL_KEY] = json.dumps({file.name: fingerprint([file]) for file in source.files})
    try:
        store.make_room(0)  # deletes what an interrupted conversion left behind
        with store.writing("config.json") as temporary:
            temporary.write_text(json.dumps(config), encoding="utf-8")
        with store.writing(WEIGHTS_FILE) as temporary:  # last, since `find` looks for this file
            mx.save_safetensors(str(temporary), tensors, metadata)
    except OSError as error:
        log.warning("The converted head cannot be kept, so each start converts it: %s", error)
        return source
    return Checkpoint(store.folder, source.name).as_head()
