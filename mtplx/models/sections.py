"""Match a model with its own section of the config file."""

import logging

from mtplx.machine import Machine
from mtplx.models.files.packs import Pack, find_pack
from mtplx.settings.config_file import Config
from mtplx.settings.schema import ModelSettings
from mtplx.types import ConfigError, ModelError

log = logging.getLogger(__name__)

_warned_of: set[str] = set()  # a server reads the config file once for each of its models


def section_for(pack: Pack, config: Config, machine: Machine) -> ModelSettings:
    """A section is named as `--model` would name the model, or by the Hub id of a pack's target."""
    names = {pack.name.lower(), pack.trunk(machine).lower()}
    headings = [heading for heading in config.sections if _model_name(heading) in names]
    if len(headings) > 1:
        raise ConfigError(
            f"The config file has sections for both {headings[0]} and {headings[1]}, which are "
            "the same model. Keep one."
        )
    return config.sections[headings[0]] if headings else ModelSettings()


def _model_name(heading: str) -> str | None:
    try:
        return find_pack(heading).name.lower()
    except (ModelError, ConfigError) as error:  # a folder may be on a disk that is not attached
        if heading not in _warned_of:
            _warned_of.add(heading)
            log.warning("A section of the config file is not used. %s", error)
        return None
