"""What a round costs, learnt from the rounds that are run anyway."""

import math
from collections.abc import Sequence

import numpy as np

KNEE = 4  # rows; about here a pass stops being bound by memory and starts being bound by arithmetic
# As shares of a one-row pass: each further row, each row past the knee, each step of the head.
DEFAULT_SHARES = (0.12, 0.10, 0.10)
MIN_SHARE = 0.005
BATCH = 8


def cost_terms(rows: float, steps: float) -> tuple[float, float, float]:
    return rows - 1, max(0, rows - KNEE), steps


class CostModel:
    """A Kalman filter over the machine's speed, which drifts, and the shares, which barely do."""

    def __init__(self, shares: Sequence[float] | None = None) -> None:
        """`shares` were measured by the tuner, and so are trusted more than the defaults."""
        self.shares = list(shares or DEFAULT_SHARES)
        self._log_seconds: float | None = None  # of a one-row pass
        self._covariance = np.diag([0.3, *([0.03] * 3 if shares else [0.25, 0.1, 0.1])]) ** 2
        self._unread: list[tuple[int, int, float]] = []
        self._drift = np.diag([0.03, *[0.002] * 3]) ** 2

    def of(self, rows: float, steps: float = 0) -> float:
        """In one-row passes."""
        (near, far, step), terms = self.shares, cost_terms(rows, steps)
        return 1 + near * terms[0] + far * terms[1] + step * terms[2]

    def observe(self, rows: int, steps: int, seconds: float) -> None:
        """Rounds are taken several at a time: after a pass on the CPU, no code is in its caches."""
        self._unread.append((rows, steps, seconds))
        if len(self._unread) == BATCH:
            for each in self._unread:
                self._update(*each)
            self._unread.clear()

    def _update(self, rows: int, steps: int, seconds: float) -> None:
        cost = self.of(rows, steps)
        measured = math.log(max(seconds, 1e-9) / cost)
        if self._log_seconds is None:
            self._log_seconds = measured
        slopes = np.array([1, *(term / cost for term in cost_terms(rows, steps))])
        self._covariance += self._drift
        leverage = self._covariance @ slopes
        variance = float(slopes @ leverage) + 0.12**2
        # A round that another process interrupted says little, so surprises are clipped.
        bound = 2 * math.sqrt(variance)
        surprise = min(bound, max(-bound, measured - self._log_seconds))
        speed, *changes = (leverage * (surprise / variance)).tolist()
        self._covariance -= np.outer(leverage, leverage / variance)
        self._log_seconds += speed
        self.shares = [max(MIN_SHARE, s + c) for s, c in zip(self.shares, changes, strict=True)]
