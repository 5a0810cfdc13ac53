"""The config file: the user's own settings, then the profiles that `mtplx tune` stores."""

import contextlib
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from mtplx.files import locked, normalise_keys, read_text, read_toml, suggestion, write_atomically
from mtplx.settings import parsers as v
from mtplx.settings import schema as settings
from mtplx.types import MAX_DEPTH, MAX_DRAFTS, ConfigError

CONFIG_FORMAT = 1
MARKER = "# `mtplx tune` rewrites what follows. Put your own settings above this line."


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that a tuning depends on."""

    model: str
    chip: str
    memory_gb: int
    quantization: str
    head: str
    kernels: str
    revision: str
    mlx: str
    cluster: str = ""  # each rank's machine, where there are several

    def differences(self, other: "Setup") -> list[str]:
        return [name for name, value in asdict(self).items() if value != getattr(other, name)]


@dataclass(frozen=True, kw_only=True)
class Profile:
    setup: Setup
    depth: int
    p_min: float = 0.0
    sampling: str = "coupled"
    gated_depth: int = 0  # how far `auto` may draft, where going past the cap was found to pay
    draft_vocab: int = 0
    slower_kernels: tuple[str, ...] = ()  # Metal kernels that lost to stock MLX
    speedup: float = 1.0
    cost_shares: list[float] = field(default_factory=list)  # see engine/costs.py
    tuned_at: str = ""
    candidates: list[dict[str, Any]] = field(default_factory=list)  # the table, to show it again

    def to_dict(self) -> dict[str, Any]:
        flat = asdict(self)
        return {**flat.pop("setup"), **flat}


def _shares(value: Any) -> list[float]:
    if not isinstance(value, list) or len(value) not in (0, 3):
        raise ValueError("must be a list of three numbers.")
    return list(map(v.number(0), value))


def _candidates(value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(row, dict) for row in value):
        raise ValueError("must be a list of tables.")
    return value


_PARSERS: dict[str, v.Parser] = {
    **{f.name: str for f in fields(Setup)},
    "memory_gb": v.integer(0),
    "depth": v.integer(0, MAX_DEPTH),
    "p_min": v.number(0, 1),
    "sampling": settings.SETTINGS["spec_draft_sampling"].parse,
    "gated_depth": v.integer(0, MAX_DRAFTS),
    "draft_vocab": v.integer(0),
    "slower_kernels": lambda names: v.several(v.text)(names) if names else (),
    "speedup": v.number(0),
    "cost_shares": _shares,
    "tuned_at": str,
    "candidates": _candidates,
}


@dataclass(frozen=True)
class Config:
    values: settings.Values
    profiles: list[Profile]

    def profile_for(self, setup: Setup) -> Profile | None:
        return next((profile for profile in self.profiles if profile.setup == setup), None)

    def stale_because(self, setup: Setup) -> list[str]:
        """What has changed since the nearest tuning of this model on this chip."""
        changes = [setup.differences(profile.setup) for profile in self.profiles]
        return min((c for c in changes if not {"model", "chip"} & set(c)), key=len, default=[])


def _read_profile(entry: Any, where: str) -> Profile:
    if not isinstance(entry, dict):
        raise ConfigError(f"{where} must be a [[profiles]] table.")
    parsed = {}
    for key, value in normalise_keys(entry, where).items():
        if key not in _PARSERS:
            misplaced = " Move it to the top of the file." if key in settings.SETTINGS else ""
            raise ConfigError(f"{where} has no key {key}.{misplaced or suggestion(key, _PARSERS)}")
        try:
            parsed[key] = _PARSERS[key](value)
        except ValueError as error:
            raise ConfigError(f"{where}: {key} {error}") from None
    required = [*(f.name for f in fields(Setup) if f.default is MISSING), "depth"]
    if missing := [name for name in required if name not in parsed]:
        raise ConfigError(f"{where} lacks {missing[0]}. Delete that profile and tune again.")
    setup = Setup(**{f.name: parsed.pop(f.name, f.default) for f in fields(Setup)})
    return Profile(setup=setup, **parsed)


def read_config(path: Path) -> Config:
    table = read_toml(path, CONFIG_FORMAT) if path.exists() else {}
    entries = table.pop("profiles", [])
    entries = entries if isinstance(entries, list) else [None]
    profiles = [_read_profile(e, f"{path}: profile {n}") for n, e in enumerate(entries, start=1)]
    return Config(settings.from_config(table, path), profiles)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path):
            yield
    except OSError as error:
        cause = f"Cannot write {path}: {error.strerror}." if error.strerror else error
        raise ConfigError(f"{cause} Set MTPLX_CONFIG to a file that you can write.") from error


def check_writable(path: Path) -> None:
    with _locked(path), tempfile.TemporaryFile(dir=path.resolve().parent):
        pass


def store_profile(path: Path, profile: Profile) -> None:
    """Add or replace one profile. The text above the marker stays as it was written."""
    outdated = {"revision", "mlx"}  # another quantization, head or backend may come back
    with _locked(path):
        profiles = read_config(path).profiles
        kept = [p for p in profiles if not set(p.setup.differences(profile.setup)) <= outdated]
        write_atomically(path, _render(read_text(path) if path.exists() else "", [*kept, profile]))


def _render(old: str, profiles: list[Profile]) -> str:
    import tomli_w

    def own_part(text: str) -> dict[str, Any]:
        return {k: value for k, value in tomllib.loads(text).items() if k.lower() != "profiles"}

    own, above = own_part(old), old.partition(MARKER)[0].rstrip()
    if tomllib.loads(above) != own:  # the marker was moved or deleted
        above = tomli_w.dumps(own).rstrip()
    if "format" not in map(str.lower, own):
        above = f"format = {CONFIG_FORMAT}\n{above}".rstrip()
    tables = "\n" + tomli_w.dumps({"profiles": [profile.to_dict() for profile in profiles]})
    return f"{above}\n\n{MARKER}\n{tables}"
