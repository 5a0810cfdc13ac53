"""The config file: the user's own settings, then the profiles that `mtplx tune` stores."""

import contextlib
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mtplx.files import locked, normalise_keys, place_of, read_text, read_toml, write_atomically
from mtplx.settings import sources
from mtplx.settings.profiles import Profile, Setup, read_profile
from mtplx.settings.schema import SETTINGS, ModelSettings, ServerSettings, Settings
from mtplx.types import ConfigError, OptionError

CONFIG_FORMAT = 1
MARKER = "# `mtplx tune` rewrites what follows. Put your own settings above this line."


@dataclass(frozen=True)
class Config:
    settings: Settings
    profiles: list[Profile]
    sections: dict[str, ModelSettings] = field(default_factory=dict)  # by the name of a model

    @property
    def values(self) -> dict[str, Any]:
        """The settings that the file holds, by name."""
        return self.settings.given()

    def profile_for(self, setup: Setup) -> Profile | None:
        return next((profile for profile in self.profiles if profile.setup == setup), None)

    def stale_because(self, setup: Setup) -> list[str]:
        """What has changed since the nearest tuning of this model on this chip."""
        changes = [setup.differences(profile.setup) for profile in self.profiles]
        return min((c for c in changes if not {"model", "chip"} & set(c)), key=len, default=[])


def read_config(path: Path) -> Config:
    """A file that does not exist is empty. Files that it names are looked for beside it."""
    table = read_toml(path, CONFIG_FORMAT) if path.exists() else {}
    entries = table.pop("profiles", [])
    if not isinstance(entries, list):
        raise ConfigError(f"{place_of('profiles', path)}: write each profile under [[profiles]].")
    profiles = [
        read_profile(entry, f"{path}: profile {number}")
        for number, entry in enumerate(entries, start=1)
    ]
    sections = _read_sections(table.pop("models", {}), path)
    for key, value in table.items():
        if isinstance(value, dict) and key not in SETTINGS:
            raise ConfigError(
                f"{place_of(key, path)}: the config file has no [{key}] section. "
                "Settings go at the top of the file, under no heading, "
                'or under [models."NAME"] for one model.'
            )
    try:
        settings = sources.parse(
            Settings, table, lambda key: f"{place_of(key, path)}: {key}", path.parent
        )
    except OptionError as error:
        raise ConfigError(str(error)) from None
    return Config(settings, profiles, sections)


def _read_sections(models: Any, path: Path) -> dict[str, ModelSettings]:
    if not isinstance(models, dict) or not all(isinstance(each, dict) for each in models.values()):
        raise ConfigError(
            f'{place_of("models", path)}: write each model\'s settings under [models."NAME"].'
        )
    sections: dict[str, ModelSettings] = {}
    for name, table in _named_tables(models):
        if name in sections:
            raise ConfigError(f"{path} has two sections for {name}. Keep one.")
        sections[name] = _read_section(table, f'{path}: [models."{name}"]', path.parent)
    return sections


def _named_tables(tables: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """TOML reads [models.qwen-3.5-4b], without quotes, as nested tables. Their names are joined."""
    for name, table in tables.items():
        nested = {
            key: value
            for key, value in table.items()
            if isinstance(value, dict) and normalise_keys({key: value}, name).keys() - SETTINGS
        }
        if own := {key: value for key, value in table.items() if key not in nested}:
            yield name.strip(), own
        for rest, inner in _named_tables(nested):
            yield f"{name}.{rest}".strip(), inner


def _read_section(table: dict[str, Any], place: str, folder: Path) -> ModelSettings:
    table = normalise_keys(table, place)
    for key in table:
        if key in ("model", "memory_budget", "format", *ServerSettings.model_fields):
            raise ConfigError(
                f"{place} {key} is not one model's setting. Move it to the top of the file."
            )
    try:
        return sources.parse(ModelSettings, table, lambda key: f"{place} {key}", folder)
    except OptionError as error:
        raise ConfigError(str(error)) from None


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
