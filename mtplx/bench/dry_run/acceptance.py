"""The acceptance rates that the dry run assumes, since it has no real drafts to measure."""

from collections.abc import Sequence

# Qwen3.8-27B's published rates, which stand in for those of packs that publish none.
DEFAULT_RATES = (0.979, 0.867, 0.776)
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Acceptance:
    def __init__(self, rates: Sequence[float]) -> None:
        """`rates[i]` is the share of rounds in which the first i + 1 draft tokens are accepted."""
        self.rates = list(rates or DEFAULT_RATES)
        # What a well-calibrated head would report, on average, for one draft token.
        self.confidence: float = self.rates[-1] ** (1 / len(self.rates))

    def cumulative(self, drafts: int) -> list[float]:
        """Past the stated rates, each draft token is as likely to pass as the last stated one."""
        rates = [1.0, *self.rates]
        while len(rates) <= drafts:
            rates.append(rates[-1] * rates[-1] / rates[-2])
        return rates[1 : drafts + 1]

    def expected_tokens(self, drafts: int) -> float:
        return 1 + sum(self.cumulative(drafts))

    def accepted(self, drafts: int, round_number: int) -> int:
        """The same in every run. Multiples of the golden ratio cover 0 to 1 evenly."""
        draw = round_number * GOLDEN_RATIO % 1
        return len([rate for rate in self.cumulative(drafts) if draw < rate])
