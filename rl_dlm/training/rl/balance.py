"""Evens out an update's work between ranks, since all wait for the fullest, and groups with no spread are skipped.

A turn belongs to the rank that sampled it, and is only lent for one update. The loans follow from the batch alone, so
a resumed run makes the same ones.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import Turn
from rl_dlm.estimators.packing.table import cost_of
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.training.rl.batch_file import Stored, restored_turn, stored_turn

# A smaller saving would not repay sending the turns, and running their prompts again.
LEAST_SAVING = 0.05


class Loan(NamedTuple):
    owner: int
    turn: int
    """Its place among the owner's turns."""
    borrower: int


def plan_loans(positions: Sequence[Sequence[int]]) -> list[Loan]:
    """Moves the fullest rank's last turn to the emptiest, while that helps. Takes the sizes of each rank's turns."""
    loads, kept, loans = list(map(sum, positions)), list(map(len, positions)), list[Loan]()
    before = max(loads)
    while True:
        owner, borrower = loads.index(max(loads)), loads.index(min(loads))
        if not kept[owner] or loads[borrower] + (size := positions[owner][kept[owner] - 1]) >= loads[owner]:
            return sorted(loans) if max(loads) <= (1 - LEAST_SAVING) * before else []
        kept[owner] -= 1
        loads[owner] -= size
        loads[borrower] += size
        loans.append(Loan(owner, kept[owner], borrower))


@contextmanager
def balanced(turns: Sequence[Turn], model: DiffusionLM) -> Iterator[Sequence[Turn]]:
    """Yields the turns that this rank is to score. A lent turn then gets the scores that its borrower has kept."""
    rank, sizes = ranks.rank(), (cost_of(turn.plan).positions if turn.plan else 0 for turn in turns)
    if ranks.world_size() == 1 or not (loans := plan_loans(ranks.gather(list(sizes)))):
        yield turns
        return
    lent, parcels = [loan for loan in loans if loan.owner == rank], [list[Stored]() for _ in range(ranks.world_size())]
    for loan in lent:
        parcels[loan.borrower].append(stored_turn(turns[loan.turn]))
    owners = sorted({loan.owner for loan in loans})
    borrowed = [restored_turn(stored, model) for owner in owners for stored in ranks.scatter(parcels, owner)]
    yield [*turns[: len(turns) - len(lent)], *borrowed]
    # Cloned, since a slice would be sent with all of its micro-batch's scores.
    scores = [
        {name: each.cpu().clone() for name in ("old", "reference") if (each := getattr(turn, name)) is not None}
        for turn in borrowed
    ]
    returned = list(map(iter, ranks.gather(scores)))
    for loan in loans:
        for name, each in next(returned[loan.borrower]).items():
            if loan.owner == rank:
                setattr(turns[loan.turn], name, each.to(model.device))
