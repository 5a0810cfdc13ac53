"""Merge settings from several sources, so that the higher source gets what it asks for."""

from typing import Any

from mtplx.paths import config_file
from mtplx.settings.config_file import read_config
from mtplx.settings.schema import BaseSettings
from mtplx.settings.sources import Shape, from_variables
from mtplx.types import MODEL_DRAFTERS

# Each of these values turns speculation off.
_OFF = {"generation_mode": "ar", "depth": 0, "spec_draft_n_max": 0, "spec_type": ("none",)}
# A source that gives one of a pair replaces both.
_PAIRS = ({"depth", "spec_draft_n_max"}, {"grammar", "json_schema"})
# A source can ask for the default of these, as `--seed -1` does, which is parsed as None.
_RESETTABLE = {"seed", "max_tokens", "context_window"}


def merge(shape: type[Shape], *sources: BaseSettings) -> Shape:
    """The settings of `shape` from all sources, which come lowest first.

    A higher source wins, also over lower settings of another name that would undo it.
    """
    known = shape.model_fields
    values: dict[str, Any] = {}
    labels: dict[str, str] = {}
    for source in sources:
        higher = {name: value for name, value in source.given().items() if name in known}
        reset = (_RESETTABLE & source.model_fields_set) - higher.keys()
        for name in _overridden(values, higher) | reset:
            values.pop(name, None)
        values |= higher
        labels |= source._labels
    # Each source has been validated already. This is also much quicker than `model_construct`.
    merged = shape().model_copy(update=values)
    merged._labels = labels
    return merged


def with_defaults(shape: type[Shape], given: BaseSettings) -> Shape:
    """`given` over the variables over the top of the config file."""
    return merge(shape, read_config(config_file()).settings, from_variables(shape), given)


def _overridden(lower: dict[str, Any], higher: dict[str, Any]) -> set[str]:
    """The names of the lower settings that would undo a higher one."""
    names: set[str] = set()
    for pair in _PAIRS:
        if higher.keys() & pair:
            names |= pair
    asks_for_drafts = any(higher.get(name, off) != off for name, off in _OFF.items())
    if asks_for_drafts or higher.get("speculative_ngram"):
        names |= {name for name, off in _OFF.items() if lower.get(name) == off}
    lower_names_a_head = any(name in MODEL_DRAFTERS for name in lower.get("spec_type", ()))
    if higher.get("generation_mode") == "mtp" and not lower_names_a_head:
        names.add("spec_type")
    if "spec_type" in higher:
        names.add("speculative_ngram")
    if "model" in higher and "model" in lower and higher["model"] != lower["model"]:
        names.add("head")  # it belongs to the other model
    return names
