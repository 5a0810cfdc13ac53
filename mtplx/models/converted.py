"""Heads that were taken out of their original checkpoints, kept in int8."""

import hashlib
import json
import logging
from pathlib import Path

import mlx.core as mx

from mtplx.files import replacing, write_atomically
from mtplx.models.families import family_for
from mtplx.models.files.checkpoint import HEAD_FORMAT, Checkpoint, HeadSource
from mtplx.models.weights import Weights, quantize
from mtplx.paths import cache_folder
from mtplx.types import ModelError

log = logging.getLogger(__name__)

FILE = "mtp.safetensors"


def _folder(name: str) -> Path:
    """A Hub id is enough, so that the original's shards can be deleted. A folder may change."""
    path = Path(name).expanduser()
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path] * path.is_file()
    stamps = [(str(file.resolve()), file.stat().st_mtime_ns) for file in files if file.exists()]
    key = hashlib.sha256(repr(stamps or name.lower()).encode()).hexdigest()[:16]
    return cache_folder() / "heads" / f"{HEAD_FORMAT}-{key}"


def find(name: str) -> HeadSource | None:
    if not (_folder(name) / FILE).exists():
        return None
    try:
        return Checkpoint(_folder(name), name).as_head()
    except ModelError as error:
        log.warning("Converting the head again: %s", error)
        return None


def convert(source: HeadSource) -> HeadSource:
    folder, tensors = _folder(source.name), Weights()
    log.info("Converting the head in %s to int8 (once)", source.name)
    for name, tensor in family_for(source.config).head_weights(source, source.config).items():
        # Routers are small, and mlx-lm has no quantized form of them.
        wanted = tensor.ndim > 1 and not name.endswith("mlp.gate.weight")
        parts = quantize(name, tensor, 8) if wanted else {name: tensor}
        mx.eval(parts)  # one at a time, or the floats would all be in memory together
        tensors |= {f"mtp.{inner}": part for inner, part in parts.items()}
    config = {key: value for key, value in source.config.items() if key != "quantization_config"}
    metadata = {"mtplx_head_format": str(HEAD_FORMAT), "mtp_norm_encoding": "absolute"}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "config.json", json.dumps(config))
        with replacing(folder / FILE) as fresh:
            mx.save_safetensors(str(fresh), tensors, metadata)
    except OSError as error:
        log.warning("The converted head cannot be kept, so each start converts it: %s", error)
        return source
    return Checkpoint(folder, source.name).as_head()
