"""What the processes of a run say to each other. Each function also works in a lone process."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from rl_dlm.errors import UserError
from rl_dlm.rewards.errors import RewardError

T = TypeVar("T")


class Halt(UserError):
    """Raised on every rank at once, with the weights intact, so that the run can save before it stops."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    dist.all_gather_object(values, value)
    return values


def most(number: int) -> int:
    if world_size() == 1:
        return number
    tensor = torch.tensor(number, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's items."""
    return items[rank() :: world_size()]


def unshare(items: Sequence[T]) -> list[T]:
    """Every rank's items, in their order before `share`."""
    shares = gather(items)
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]


def together(work: Callable[[], T]) -> T:
    """Runs `work` on every rank. A user's error on any of them becomes a Halt on all."""
    cause = None
    try:
        result = work()
    except (UserError, RewardError) as error:
        cause = str(error)
    for message in gather(cause):
        if message is not None:
            raise Halt(message)
    return result


def on_first(work: Callable[[], T]) -> T:
    """Runs `work` on rank 0, and gives every rank its result."""
    return gather(together(lambda: work() if rank() == 0 else None))[0]  # type: ignore[return-value]
