"""A racing algorithm: settings are sampled side by side, and those that fall clearly behind are
dropped, until the best is known or the time is up."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from mtplx.tuning.statistics import (
    MIN_CLEAR_GAIN,
    MIN_SAMPLES,
    Timings,
    is_clearly_faster,
    quiet_samples,
    speedup,
)
from mtplx.types import Speculation

PLAIN = Speculation()
TIE = 1.01  # a smaller lead is a tie, however certain it is
# Looking again and again at a 95% interval would drop good settings, so it is widened for that.
DROP_WIDTH = 1.5
# A result is conclusive if, by the 95% intervals, no setting can beat the winner by this much.
# Whether to draft at all matters more than the exact depth, so it has the tighter bound.
MAX_DOUBT_ABOUT_DRAFTING, MAX_DOUBT_ABOUT_DEPTH = 1.05, 1.10
MIN_CONCLUSIVE_SAMPLES = 10


class Race:
    def __init__(
        self,
        candidates: Sequence[Speculation],
        references: Iterable[Speculation] = (),
        must_beat: Mapping[Speculation, Speculation] | None = None,
    ) -> None:
        """`candidates` come simplest first, from plain decoding on. `references` are timed to the
        end for comparison, and can win only if they are candidates too. A candidate in
        `must_beat` wins only if it is clearly faster than the simpler one that it maps to."""
        self._candidates, self._must_beat = candidates, must_beat or {}
        self._remaining = list(candidates)
        self._references = [PLAIN, *references]
        self.samples: list[Timings[Speculation]] = []

    def running(self) -> list[Speculation]:
        """The settings that are still being timed."""
        return list(dict.fromkeys(self._references + self._remaining))

    @property
    def quiet_samples(self) -> list[Timings[Speculation]]:
        return quiet_samples(self.samples, PLAIN)

    def run(
        self,
        replies: Iterable[Iterable[Timings[Speculation]]],
        min_replies: int,
        is_out_of_time: Callable[[], bool],
    ) -> None:
        """Nothing is dropped before `min_replies`, since the best setting depends on the text."""
        for count, samples in enumerate(replies, start=1):
            for sample in samples:
                self.samples.append(sample)
                if is_out_of_time():
                    return
            if count >= min_replies and len(self.samples) >= MIN_SAMPLES:
                self._drop_losers()
                if self._is_settled():
                    return
            if is_out_of_time():
                return

    def winner(self) -> Speculation:
        """The simplest candidate that is tied with the fastest."""
        samples, fastest = self.quiet_samples, self._fastest()

        def is_tied(other: Speculation) -> bool:
            lead = speedup(samples, fastest, other)
            return lead.value < TIE or (lead.value < MIN_CLEAR_GAIN and lead.low <= 1)

        winner = next(filter(is_tied, self._remaining))
        while simpler := self._must_beat.get(winner):
            if is_clearly_faster(samples, winner, simpler):
                break
            winner = simpler
        return winner

    def is_conclusive(self) -> bool:
        """Whether the winner is sure to be the best or close to it. A tight tie is conclusive."""
        samples, winner = self.quiet_samples, self.winner()
        if len(samples) < MIN_CONCLUSIVE_SAMPLES:
            return False
        for other in self._candidates:
            is_about_drafting = PLAIN in (winner, other)
            bound = MAX_DOUBT_ABOUT_DRAFTING if is_about_drafting else MAX_DOUBT_ABOUT_DEPTH
            if speedup(samples, other, winner).high >= bound:
                return False
        return True

    def _fastest(self) -> Speculation:
        samples, fastest = self.quiet_samples, self._remaining[0]
        for other in self._remaining[1:]:
            if speedup(samples, other, fastest).value > 1:
                fastest = other
        return fastest

    def _drop_losers(self) -> None:
        samples, fastest = self.quiet_samples, self._fastest()

        def may_catch_up(other: Speculation) -> bool:
            ratio = speedup(samples, other, fastest)
            return other == fastest or (
                ratio.value + DROP_WIDTH * (ratio.high - ratio.value) >= 1 / TIE
            )

        self._remaining = list(filter(may_catch_up, self._remaining))

    def _is_settled(self) -> bool:
        """Whether more samples could no longer find a clear gain over the winner."""
        samples, winner = self.quiet_samples, self.winner()
        highs = [speedup(samples, other, winner).high for other in self._remaining]
        return max(highs) < MIN_CLEAR_GAIN and self.is_conclusive()
