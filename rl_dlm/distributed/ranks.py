"""Communication between the processes of a run. Each function also works in a lone process."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import TypeVar

import torch
import torch.distributed as dist

from rl_dlm.distributed.launch import is_first_process
from rl_dlm.distributed.preemption import OutOfTime, countdown
from rl_dlm.errors import UserError

T = TypeVar("T")
logger = logging.getLogger(__name__)


class Halt(UserError):
    """Raised on every rank at once, with the weights intact, so that the run can save before it stops."""


class Preempted(Halt):
    """The job is about to be killed, so every rank has left its step unfinished."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def warn(message: str) -> None:
    """Logs a warning once, and not on every rank, also before the ranks have met."""
    if rank() == 0 and is_first_process():
        logger.warning(message)


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def leave() -> None:
    """Ends the process group, and with it gloo's threads, which can abort a process that exits while they work."""
    if dist.is_initialized():
        dist.barrier()
        # DDP holds the group too. Freed after it, DDP would end those threads while it keeps the GIL from them.
        gc.collect()
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Returns every rank's value, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    dist.all_gather_object(values, value)
    return values


def scatter(values: Sequence[T], source: int) -> T:
    """Returns this rank's one of the values of the rank `source`, which has one for each rank."""
    received = [values[rank()]]
    if world_size() > 1:
        dist.scatter_object_list(received, list(values) if rank() == source else None, source)
    return received[0]


def maximum(number: int) -> int:
    if world_size() == 1:
        return number
    tensor = torch.tensor(number, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def add_up(values: Mapping[str, float]) -> dict[str, float]:
    """Sums each value over the ranks that have it."""
    everyones = gather(values)
    return {name: sum(each.get(name, 0) for each in everyones) for name in dict.fromkeys(chain(*everyones))}


def shard(items: Sequence[T]) -> Sequence[T]:
    """Returns this rank's items. They are dealt out in turn, so rank 0 has the first."""
    return items[rank() :: world_size()]


def unshard(items: Sequence[T]) -> list[T]:
    """Gathers every rank's items, in their order before `shard`."""
    shards = gather(items)
    return [shards[index % len(shards)][index // len(shards)] for index in range(sum(map(len, shards)))]


def _together(work: Callable[[], T]) -> T:
    halt: Halt | None = None
    try:
        result = work()
    except UserError as error:
        halt = Halt(str(error))
    except OutOfTime:
        halt = Preempted()
    for each in gather(halt):
        if each is not None:
            raise each
    return result


def sync_errors(work: Callable[[], T]) -> T:
    """Runs `work` on every rank. A user's error on any of them becomes a Halt on all, and so does preemption.

    That can end `work` at any line, so it must leave the weights alone and wait for no other rank.
    """
    return _together(countdown.interruptible()(work))


def halt_if_preempted() -> None:
    """A place to stop inside work that `sync_errors` cannot hold. Call it on every rank."""
    if maximum(int(countdown.expired)):
        raise Preempted


def on_first_rank(work: Callable[[], T]) -> T:
    """Runs `work` on rank 0, to its end, and gives every rank its result."""
    return gather(_together(lambda: work() if rank() == 0 else None))[0]  # type: ignore[return-value]
