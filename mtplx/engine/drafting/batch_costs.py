"""What a round costs for a whole batch, given how the target model runs one."""

from collections.abc import Sequence

from mtplx.engine.drafting.acceptance import RoundStats
from mtplx.engine.drafting.cost_model import CostModel

_MEMORY = 0.95  # how much of the recent replays' record is left after a round


class BatchCosts:
    """`CostModel` prices one pass. A round has more if sequences do not share a pass, and more rows
    if the tokens that a rejection keeps are run again. The arguments are those of `Target`, and
    `further_step_share` is what each further sequence adds to the cost of a draft step."""

    def __init__(
        self,
        costs: CostModel,
        shares_passes: bool = True,
        max_folded_rows: int | None = None,
        further_step_share: float = 0.0,
    ) -> None:
        self._costs, self.shares_passes, self._max_folded = costs, shares_passes, max_folded_rows
        self._further_step_share = further_step_share
        self._backlogs: list[int] = []  # for each sequence, the rows that it must run again
        self._replay_cost = self._drafts = 0.0  # of recent rounds

    def of(self, sequences: int, rows: float, steps: float = 0, context: int = 0) -> float:
        """A round in which the sequences have `rows` between them, with the replay that its drafts
        usually lead to."""
        passes = 1 if self.shares_passes else sequences
        steps *= 1 + self._further_step_share * (sequences - 1)
        cost = passes * self._costs.of(rows / passes, steps / passes, context)
        # The 1 lets the price fall while nothing is drafted, so that drafts are tried again.
        replay = self._replay_cost / (1 + self._drafts)
        return cost + replay * min(sequences, rows - sequences)

    def observe(self, rounds: Sequence[RoundStats], context: int, seconds: float) -> float:
        """Learn from a round's time. Returns what the round cost, with any replay in it."""
        longest, *others = sorted((stats.steps for stats in rounds), reverse=True)
        steps = longest + self._further_step_share * sum(others)
        own_rows = [1 + stats.verified for stats in rounds]
        needed = [sum(own_rows)] if self.shares_passes else own_rows
        passes = needed if self._max_folded is None else self._replay(rounds, self._max_folded)
        count = len(passes)
        self._costs.observe(sum(passes) / count, steps / count, context, seconds / count)
        cost = self._of_passes(passes, steps, context)
        if self._max_folded is not None:
            replay = cost - self._of_passes(needed, steps, context)
            self._replay_cost = _MEMORY * self._replay_cost + replay
            self._drafts = _MEMORY * self._drafts + sum(1 for stats in rounds if stats.verified)
        return cost

    def _of_passes(self, passes: Sequence[int], steps: float, context: int) -> float:
        return sum(self._costs.of(rows, steps / len(passes), context) for rows in passes)

    def _replay(self, rounds: Sequence[RoundStats], max_folded: int) -> list[int]:
        """The rows of each pass that the round had. This follows `GenericCache`."""
        if len(self._backlogs) != len(rounds):  # the batch has changed
            self._backlogs = [0] * len(rounds)
        passes = []
        for index, stats in enumerate(rounds):
            folded = self._backlogs[index]
            if stats.verified and folded > max_folded:
                passes.append(folded)
                folded = 0
            passes.append(folded + 1 + stats.verified)
            is_rejected = stats.accepted < stats.verified
            self._backlogs[index] = folded + 1 + stats.accepted if is_rejected else 0
        return passes
