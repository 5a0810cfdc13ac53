"""The config file: the user's own settings, then the profiles that `mtplx tune` stores."""

import contextlib
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtplx.files import locked, place_of, read_text, read_toml, write_atomically
from mtplx.settings import sources
from mtplx.settings.profiles import Profile, Setup, read_profile
from mtplx.settings.schema import SETTINGS, Settings
from mtplx.types import ConfigError, OptionError

CONFIG_FORMAT = 1
MARKER = "# `mtplx tune` rewrites what follows. Put your own settings above this line."


@dataclass(frozen=True)
class Config:
    settings: Settings
    profiles: list[Profile]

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
    for key, value in table.items():
        if isinstance(value, dict) and key not in SETTINGS:
            raise ConfigError(
                f"{place_of(key, path)}: the config file has no [{key}] section. "
                "Settings go at the top of the file, under no heading."
            )
    try:
        settings = sources.parse(
            Settings, table, lambda key: f"{place_of(key, path)}: {key}", path.parent
        )
    except OptionError as error:
        raise ConfigError(str(error)) from None
    return Config(settings, profiles)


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
