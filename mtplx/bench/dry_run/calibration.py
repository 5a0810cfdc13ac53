"""Fits the estimate's constants to published mlx-lm speeds, and checks it against others."""

import functools
from typing import NamedTuple

import numpy as np

from mtplx.bench.dry_run.chips import find_chip
from mtplx.bench.dry_run.estimate import Constants, simulate, weighted_bytes
from mtplx.bench.dry_run.measure import Round, count_round, time_round
from mtplx.bench.dry_run.mlx_lm_side import REFERENCE_MS, REFERENCE_PACK, mlx_lm_loop, pass_times
from mtplx.bench.dry_run.shapes import Precision, read_shapes
from mtplx.bench.dry_run.weights import build_model, parameters
from mtplx.models.files.packs import find_pack
from mtplx.types import Sampling

CONTEXT = 512  # as in the fitted figures; it is assumed for the others, as is greedy sampling
PACKS = {
    "4B": "qwen-3.5-4b",
    "9B": "qwen-3.5-9b",
    "27B": REFERENCE_PACK,
    "35B-A3B": "qwen-3.6-35b-a3b",
    "Gemma 31B": "gemma-4-31b",
    "GLM-4.7-Flash": "glm-4.7-flash",
}

# Plain decoding of ordinary 4-bit conversions in tok/s. docs/dry-run.md gives the sources.
FITTED = {
    "M5 Max": {"4B": 168.7, "9B": 105.0, "27B": 33.8, "35B-A3B": 148.0},
    "M1 Ultra": {"4B": 113.8, "9B": 78.1, "27B": 25.7, "35B-A3B": 75.0},
}
HELD_OUT = {
    "M2 Pro": {"4B": 63.0, "9B": 37.4, "27B": 11.6},
    "M4 Pro": {"27B": 14.7},
    "M5 Max": {"Gemma 31B": 27.8, "GLM-4.7-Flash": 103.4},
    "M1 Ultra": {"Gemma 31B": 19.4, "GLM-4.7-Flash": 47.8},
}
# No constant is fitted to these, but they decided which constants an M3 Ultra gets.
CONSULTED = {"M3 Ultra": {"27B": 39.5, "35B-A3B": 84.0}}


class Comparison(NamedTuple):
    chip: str
    model: str
    published: float
    estimated: float

    @property
    def error(self) -> float:
        return self.estimated / self.published - 1


@functools.cache
def _plain_rounds() -> tuple[dict[str, Round], float]:
    """mlx-lm's round on a 4-bit conversion of each model, and the scale of its host times."""
    rounds = {}
    for name, pack in PACKS.items():
        plain = {"quantization": Precision(bits=4), "overrides": []}
        shapes = read_shapes(find_pack(pack)).model_copy(update=plain)
        model = build_model(shapes)
        loop = mlx_lm_loop(model, Sampling(temperature=0), CONTEXT)
        counted = count_round(loop, list(parameters(model).values()), shapes.vocabulary_size)
        rounds[name] = counted.timed(time_round(loop, counted))
        if pack == REFERENCE_PACK:
            host_scale = REFERENCE_MS / min(pass_times(model))
    return rounds, host_scale


def fit(chip_name: str) -> Constants:
    """Least squares on the relative error. mlx-lm hides its host time behind the device's."""
    chip, (rounds, _) = find_chip(chip_name), _plain_rounds()
    shares = []  # of each published round time: at nominal bandwidth, and at 1 us a launch
    for name, tok_s in FITTED[chip_name].items():
        traffic = sum(weighted_bytes(step.work) for step in rounds[name].steps)
        seconds = [traffic / (chip.bandwidth_gb_s * 1e9), rounds[name].launches * 1e-6]
        shares.append([part * tok_s for part in seconds])
    slowdown, launch_us = np.linalg.lstsq(np.array(shares), np.ones(len(shares)))[0]
    return Constants(bandwidth_share=float(1 / slowdown), launch_us=float(launch_us))


def compare(published: dict[str, dict[str, float]]) -> list[Comparison]:
    rounds, host_scale = _plain_rounds()
    comparisons = []
    for chip, speeds in published.items():
        for name, tok_s in speeds.items():
            timing = simulate(rounds[name].steps, find_chip(chip), host_scale)
            comparisons.append(Comparison(chip, name, tok_s, 1000 / timing.round_ms))
    return comparisons
