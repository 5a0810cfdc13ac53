"""What the estimate knows about each Apple chip."""

from typing import NamedTuple

from mtplx.types import OptionError

DEFAULT_CHIP = "M5 Max"
# The speed of one CPU core against the M4's: an assumption, after single-core benchmarks.
CORE_SPEEDS = {"M1": 0.6, "M2": 0.7, "M3": 0.8, "M4": 1.0, "M5": 1.1}
# Nominal memory bandwidth in GB/s. Where a chip comes in two sizes, this is the larger.
BANDWIDTHS = {
    **{"M1": 68, "M1 Pro": 200, "M1 Max": 400, "M1 Ultra": 800},
    **{"M2": 100, "M2 Pro": 200, "M2 Max": 400, "M2 Ultra": 800},
    **{"M3": 100, "M3 Pro": 150, "M3 Max": 400, "M3 Ultra": 819},
    **{"M4": 120, "M4 Pro": 273, "M4 Max": 546},
    **{"M5": 153, "M5 Pro": 307, "M5 Max": 614},
}


class Chip(NamedTuple):
    name: str
    bandwidth_gb_s: float
    core_speed: float

    @property
    def is_ultra(self) -> bool:
        return self.name.endswith("Ultra")


def find_chip(name: str) -> Chip:
    """Letter case, spaces, hyphens and a leading "Apple" make no difference."""

    def key(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower())).removeprefix("apple")

    for known, bandwidth in BANDWIDTHS.items():
        if key(known) == key(name):
            return Chip(known, bandwidth, CORE_SPEEDS[known.split()[0]])
    raise OptionError(f"Unknown chip {name!r}. --chip takes one of {', '.join(BANDWIDTHS)}.")
