"""Evens out an update's work between ranks, since all wait for the fullest, and groups with no spread are skipped.

An episode belongs to the rank that sampled it, and is only lent for one update. The loans follow from the batch alone,
so a resumed run makes the same ones.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import Episode, plans_of
from rl_dlm.estimators.chunking import count_positions
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.randomness import Key
from rl_dlm.rewards.cells import Row
from rl_dlm.training.rl.batch_file import Stored, restored_episode, stored_episode

# A smaller saving would not repay sending the turns, and running their prompts again.
LEAST_SAVING = 0.05


class Loan(NamedTuple):
    owner: int
    episode: int
    """Its place among the owner's episodes."""
    borrower: int


def plan_loans(positions: Sequence[Sequence[int]]) -> list[Loan]:
    """Moves the fullest rank's last episode to the emptiest, while that helps. Takes each rank's episodes' sizes."""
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


def _kept_scores(episode: Episode) -> list[dict[str, Tensor]]:
    # Cloned, since a slice would be sent with all of its micro-batch's scores.
    return [
        {name: each.cpu().clone() for name in ("old", "reference") if (each := getattr(turn, name)) is not None}
        for turn in episode.turns
    ]


@contextmanager
def balanced(
    episodes: Sequence[Episode], model: DiffusionLM, row_of: Callable[[Key], Row]
) -> Iterator[Sequence[Episode]]:
    """Yields the episodes that this rank is to score. A lent one then gets the scores that its borrower has kept."""
    rank, sizes = ranks.rank(), (count_positions(plans_of(episode.turns)) for episode in episodes)
    if ranks.world_size() == 1 or not (loans := plan_loans(ranks.gather(list(sizes)))):
        yield episodes
        return
    lent = [loan for loan in loans if loan.owner == rank]
    parcels: list[list[tuple[Stored, Key, Any]]] = [[] for _ in range(ranks.world_size())]
    for loan in lent:
        episode = episodes[loan.episode]  # its row may not pickle, and an environment changes only the prompt
        parcels[loan.borrower].append((stored_episode(episode), episode.key, episode.row["prompt"]))
    received = (each for owner in sorted({loan.owner for loan in loans}) for each in ranks.scatter(parcels, owner))
    borrowed = [restored_episode(each, row_of(key) | {"prompt": prompt}, key, model) for each, key, prompt in received]
    yield [*episodes[: len(episodes) - len(lent)], *borrowed]
    returned = list(map(iter, ranks.gather(list(map(_kept_scores, borrowed)))))
    for loan in loans:
        scores = next(returned[loan.borrower])
        for turn, kept in zip(episodes[loan.episode].turns, scores, strict=True) if loan.owner == rank else ():
            vars(turn).update({name: each.to(model.device) for name, each in kept.items()})
