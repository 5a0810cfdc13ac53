"""Which models are in memory, and which may take requests, as a pure function of their demands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mtplx.engine.caching.budget import cache_room


@dataclass(frozen=True, kw_only=True, eq=False)
class Demand:
    """What one model has and wants. Sizes are in bytes, and times are on any one clock."""

    weights: int
    is_loaded: bool = False
    running_since: float | None = None  # None if it has no request under way
    running_bytes: int = 0  # the caches of those requests
    waiting_since: float | None = None  # when the oldest request that it has not taken yet arrived
    wanted_bytes: int = 0  # the caches, if it took those requests too
    prefix_bytes: int = 0
    last_used: float = 0.0


class Residency(NamedTuple):
    admitted: list[Demand]  # these take their waiting requests, and are loaded if need be
    # The memory for sequences and cached prefixes of each model that stays. Any other is unloaded,
    # and its running requests wait again.
    cache_limits: dict[Demand, int]


Grants = Mapping[Demand, int]  # the memory for each model's sequences


@dataclass(frozen=True)
class ResidencyPlanner:
    total: int  # the memory budget
    process: int  # what stays in use with no model loaded

    def plan(self, demands: Sequence[Demand]) -> Residency:
        """Running requests come first, then waiting ones in order of arrival, then idle models."""
        grants = self._keep_running(demands)
        admitted = self._admit(demands, grants)
        idle = self._keep_idle(demands, grants)
        return Residency(admitted, self._cache_limits(grants, idle))

    def _keep_running(self, demands: Sequence[Demand]) -> dict[Demand, int]:
        """If their caches have outgrown the budget, the model that started last is preempted."""
        grants: dict[Demand, int] = {}
        running = [demand for demand in demands if demand.running_since is not None]
        for demand in sorted(running, key=lambda each: each.running_since or 0):
            if self._fits(grants | {demand: demand.running_bytes}):
                grants[demand] = demand.running_bytes
        return grants

    def _admit(self, demands: Sequence[Demand], grants: dict[Demand, int]) -> list[Demand]:
        """Once a model has to wait, those that are in its way take no later requests. They then
        become idle, so no model starves."""
        admitted: list[Demand] = []
        may_overtake: Grants | None = None
        waiting = [demand for demand in demands if demand.waiting_since is not None]
        for demand in sorted(waiting, key=lambda each: each.waiting_since or 0):
            is_preempted = demand.running_since is not None and demand not in grants
            if may_overtake is not None and demand not in may_overtake:
                continue
            if not is_preempted and self._fits(grants | {demand: demand.wanted_bytes}):
                grants[demand] = demand.wanted_bytes
                admitted.append(demand)
            elif may_overtake is None:
                may_overtake = self._fitting_beside(demand, [*grants, *waiting])
        return admitted

    def _fitting_beside(self, blocked: Demand, others: Sequence[Demand]) -> Grants:
        """The models that fit in memory together with `blocked`. The smallest are always tried
        first, since with a changing order two models could take turns to keep it waiting."""
        grants = {blocked: blocked.wanted_bytes}
        for demand in sorted(others, key=lambda each: (each.weights, each.running_since or 0)):
            if self._fits(grants | {demand: demand.wanted_bytes}):
                grants[demand] = demand.wanted_bytes
        return grants

    def _keep_idle(self, demands: Sequence[Demand], grants: Grants) -> list[Demand]:
        """The most recently used first. They must leave room to cache the running sequences."""
        with_snapshots = {demand: 2 * size for demand, size in grants.items()}
        kept: list[Demand] = []
        for demand in sorted(demands, key=lambda each: -each.last_used):
            if not demand.is_loaded or demand.running_since is not None or demand in grants:
                continue
            if self._fits(with_snapshots | dict.fromkeys([*kept, demand], 0)):
                kept.append(demand)
        return kept

    def _cache_limits(self, grants: Grants, idle: Sequence[Demand]) -> dict[Demand, int]:
        """Busy models share the spare memory equally. Idle ones keep cached prefixes in whatever
        the busy ones are not about to use."""
        spare = max(0, self._spare({**grants, **dict.fromkeys(idle, 0)}))
        limits = {demand: size + spare // len(grants) for demand, size in grants.items()}
        spare -= sum(demand.prefix_bytes + size for demand, size in grants.items())
        for demand in idle:
            limits[demand] = max(0, spare)
            spare -= demand.prefix_bytes
        return limits

    def _fits(self, grants: Grants) -> bool:
        """A model alone always does: its own scheduler holds it to the budget."""
        return len(grants) == 1 or self._spare(grants) >= 0

    def _spare(self, grants: Grants) -> int:
        weights = sorted(demand.weights for demand in grants)
        largest = weights.pop() if weights else 0
        # Models take turns on the device, so they share the working memory of the largest.
        return cache_room(self.total, self.process + largest) - sum(weights) - sum(grants.values())
