"""Calls users' tools, `respond` functions and environments: under a timeout, and together if they are slow."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from threading import Semaphore
from typing import Any, NamedTuple

from rl_dlm.background import in_background
from rl_dlm.recipe.turns import TurnsConfig
from rl_dlm.rewards.plugins.deadline import RewardTimeout, call_with_timeout, start_coroutine
from rl_dlm.secrets import hide

SLOW_SECONDS, MAX_THREADS = 0.1, 64
MAX_ERROR = 500  # characters

Call = Callable[[], Any]


class Failed(NamedTuple):
    """Stands in for the result of a call that raised or ran out of time."""

    reason: str
    hung: bool = False

    def __str__(self) -> str:
        return f"{self.reason} (turns.timeout)" if self.hung else self.reason


class Running(NamedTuple):
    """Is returned by a tool that enforces the timeout itself, so that its time in a queue does not count."""

    future: Future[Any]


def _caught(call: Call, timeout: float) -> Any:
    try:
        return call()
    except RewardTimeout:
        return Failed(f"it did not return in {timeout:g} s", hung=True)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return Failed(hide(f"{type(error).__name__}: {error}")[:MAX_ERROR])


def _begin(call: Call, timeout: float) -> Call:
    """Runs a function, or starts a coroutine. Returns a function that waits for the result."""
    result = _caught(partial(call_with_timeout, call, timeout), timeout)
    if isinstance(result, Running):
        return partial(_caught, result.future.result, timeout)
    if inspect.isawaitable(result):
        return partial(_caught, start_coroutine(result, timeout), timeout)
    return lambda: result


def _begin_on_threads(calls: Sequence[Call], timeout: float) -> Iterator[Call]:
    """Makes the calls one after another until one is slow, so that quick functions see them in a fixed order."""
    free, overlaps = Semaphore(MAX_THREADS), False
    futures = []
    for call in calls:
        free.acquire()
        futures.append(future := in_background(partial(_begin, call, timeout)))
        future.add_done_callback(lambda _: free.release())
        overlaps = overlaps or not wait([future], SLOW_SECONDS).done
    return (future.result() for future in futures)


def call_all(calls: Sequence[Call], config: TurnsConfig) -> list[Any]:
    """Returns each call's result, or a `Failed`."""
    timeout = config.timeout
    begun = _begin_on_threads(calls, timeout) if config.thread_safe else [_begin(call, timeout) for call in calls]
    return [finish() for finish in begun]


def with_columns(function: Callable[..., Any], row: Mapping[str, Any], *inputs: Any) -> Call:
    """Prepares a call with these inputs, and with as many of the row's columns as the function takes."""
    parameters = list(inspect.signature(function).parameters.values())
    taken, named = {each.name for each in parameters[: len(inputs)]}, {each.name for each in parameters}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return partial(function, *inputs, **{k: v for k, v in row.items() if k not in taken and (takes_all or k in named)})
