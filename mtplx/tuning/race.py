"""Run settings against one another until the best is clear or the time is up."""

from collections.abc import Callable, Iterable, Sequence

from mtplx.tuning.statistics import Timings, quiet_samples, speedup
from mtplx.types import Speculation

PLAIN = Speculation()
TIE = 1.01  # a lead smaller than this is none
DOUBTFUL_LEAD = 1.02  # nor is one smaller than this, when its interval reaches down to 1
# Looking again and again at a 95% interval would drop good settings, so it is widened for that.
DROP_WIDTH = 1.5


class Race:
    def __init__(self, settings: Sequence[Speculation], pinned: Iterable[Speculation] = ()) -> None:
        """`settings` come simplest first, from plain decoding on. The `pinned` ones run to the
        end for comparison, and win only if they are among `settings`."""

        self.contenders = list(settings)
        self._pinned = [PLAIN, *pinned]
        self.samples: list[Timings[Speculation]] = []

    def field(self) -> list[Speculation]:
        return list(dict.fromkeys(self._pinned + self.contenders))

    @property
    def counted(self) -> list[Timings[Speculation]]:
        return quiet_samples(self.samples, PLAIN)

    def run(
        self,
        replies: Iterable[Iterable[Timings[Speculation]]],
        least_replies: int,
        out_of_time: Callable[[], bool],
    ) -> None:
        """Nothing is dropped before `least_replies`, since settings suit some texts more."""
        for done, samples in enumerate(replies, start=1):
            for sample in samples:
                self.samples.append(sample)
                if out_of_time():
                    return
            if done >= least_replies:
                self._drop_losers()
                if self._settled():
                    return
            if out_of_time():
                return

    def _leader(self, among: Sequence[Speculation]) -> Speculation:
        samples, leader = self.counted, among[0]
        for other in among[1:]:
            leader = other if speedup(samples, other, leader).value > 1 else leader
        return leader

    def _drop_losers(self) -> None:
        samples, leader = self.counted, self._leader(self.contenders)
        behind = {other: speedup(samples, other, leader) for other in self.contenders}
        self.contenders = [
            other
            for other, ratio in behind.items()
            if ratio.value + DROP_WIDTH * (ratio.high - ratio.value) >= 1 / TIE
        ]

    def _settled(self) -> bool:
        samples, winner = self.counted, self.winner()
        return all(
            speedup(samples, other, winner).high < DOUBTFUL_LEAD for other in self.contenders
        )

    def winner(self) -> Speculation:
        """The simplest setting that the leader does not clearly beat."""
        samples, leader = self.counted, self._leader(self.contenders)
        leads = {other: speedup(samples, leader, other) for other in self.contenders}
        return next(
            other
            for other, lead in leads.items()
            if lead.value < TIE or (lead.value < DOUBTFUL_LEAD and lead.low <= 1)
        )
