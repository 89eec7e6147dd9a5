"""Divides plans into chunks that one forward pass can hold."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise

from rl_dlm.estimators.packing.table import packing_of
from rl_dlm.estimators.plan import Plan


class _Pass:
    """Counts the positions of a pass as plans join it."""

    def __init__(self) -> None:
        self.positions = 0
        self._keys: set[Hashable] = set()
        self._previous: Plan | None = None

    def add(self, plans: Iterable[Plan]) -> "_Pass":
        for plan in (plan for plan in plans if plan.views):
            cost = (packing := packing_of(plan)).cost(plan)
            if cost.key in self._keys:
                self.positions -= cost.shared_positions
            elif self._previous:
                self.positions -= packing.inherited(plan, self._previous)
            self.positions, self._previous = self.positions + cost.positions, plan
            self._keys.add(cost.key)
        return self


def count_positions(plans: Iterable[Plan]) -> int:
    """Counts the positions of one pass over these plans, without padding."""
    return _Pass().add(plans).positions


def chunk_sets(sets: Iterable[Sequence[Plan]], limit: int) -> list[int]:
    """Divides sets of plans, in order, into runs of at most `limit` positions, and returns the runs' lengths.

    A larger set is a run of its own.
    """
    lengths: list[int] = []
    current = _Pass()
    for plans in sets:
        if not lengths or current.add(plans).positions > limit:
            lengths.append(0)
            current = _Pass().add(plans)
        lengths[-1] += 1
    return lengths


def chunk_whole(plans: Iterable[Plan], limit: int) -> list[list[Plan]]:
    """Divides the plans, in order, into chunks of at most `limit` positions. A larger plan is a chunk of its own."""
    plans = list(plans)
    borders = [0, *accumulate(chunk_sets(([plan] for plan in plans), limit))]
    return [plans[start:end] for start, end in pairwise(borders)]


def chunk(plans: Sequence[Plan], limit: int) -> list[list[Plan]]:
    """Divides the plans' views, in order, into chunks of about `limit` positions, or as few as a single view needs."""
    runs = (Plan(plan.response, views) for plan in plans if plan.views for views in packing_of(plan).split(plan, limit))
    return chunk_whole(runs, limit)


def checkpointing_saving(layers: int) -> float:
    """Estimates how many times fewer activations a position keeps with activation checkpointing than without."""
    layer = 20  # what a layer keeps, in multiples of its input
    return max(1, layers * layer / (layers + layer))
