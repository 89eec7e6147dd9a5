"""Calls a user's reward function as TRL does. If a call fails, finds the samples that cause it."""

import inspect
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from rl_dlm.errors import RewardError, excerpt, suggest
from rl_dlm.rewards.cells import is_chat
from rl_dlm.secrets import redacted
from rl_dlm.user_functions import from_environment

from ..base import Failure, Outcome, Reward, RewardInputs, Score
from ..cells import Row
from ..config import RewardConfig
from .deadline import RewardTimeout, call_with_timeout, start_coroutine

MAX_REWARD = 1e12  # its square, summed over a group, must fit a float32

_SAMPLE_ARGUMENTS = ("prompts", "completions", "completion_ids")
_TRAINER_ARGUMENTS = (*_SAMPLE_ARGUMENTS, "trainer_state", "log_metric", "log_extra")
_NOT_COLUMNS = ("prompt", "completion", *_TRAINER_ARGUMENTS)
_MAX_HANGS = 3  # in a row, while looking for the samples that fail


class _CallFailed(Exception):
    """A call raised, timed out, or returned no list of rewards."""

    def __init__(self, reason: str, hung: bool = False) -> None:
        self.reason, self.hung = reason, hung


class FunctionReward(Reward):
    """A reward that calls a user's function. With `stop`, the search for failing samples ends at the first."""

    def __init__(self, function: Callable[..., Any], name: str, config: RewardConfig, stop: bool) -> None:
        self.name, self._timeout, self._stop = name, config.timeout or 60.0, stop
        self.gives_verdicts, options = bool(config.verdict), from_environment(config.options)
        redacted({"options": options})  # from here on, messages hide its secrets
        self._check_options(function, options)
        parameters, has_kwargs = _parameters(function)
        takes_samples = (parameters.keys() - options.keys()) & {*_SAMPLE_ARGUMENTS, "rollouts"}
        if inspect.isclass(function) or not (has_kwargs or takes_samples):
            function, options = self._build(function, options), {}
            parameters, has_kwargs = _parameters(function)
        self._function, self._options, self._parameters, self._has_kwargs = function, options, parameters, has_kwargs
        self._columns: dict[str, None] = {}
        # A coroutine runs on the event loop's thread in any case.
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.thread_safe = is_async if config.thread_safe is None else config.thread_safe

    def _check_options(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        parameters, has_kwargs = _parameters(function)
        known = [name for name in parameters if name not in _TRAINER_ARGUMENTS]
        for key in options:
            if key in _TRAINER_ARGUMENTS:
                raise RewardError(f"The reward {self.name} gets {key!r} from the trainer, so it cannot be an option.")
            misspelt = get_close_matches(key, set(known) - set(options), cutoff=0.8)
            if key not in known and (misspelt or not has_kwargs):
                raise RewardError(f"The reward {self.name} has no option {key!r}.{suggest(key, known)}")

    def _build(self, factory: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
        """Calls a class, or a factory such as TRL's `get_repetition_penalty_reward`, with the options."""
        advice = f"The reward {self.name} must take `completions` and `**kwargs`, or build such a function from options"
        try:
            function = factory(**options)
        except Exception as error:
            raise RewardError(f"{advice}. Called with its options, it {_describe(error)}.") from error
        if not callable(function):
            raise RewardError(f"{advice}. Called with its options, it returned {excerpt(function)}.")
        return function

    def check(self, rows: Sequence[Row], each_row: bool) -> list[bool]:
        self._remember_columns(rows)
        if clashes := self._columns.keys() & self._options:
            raise RewardError(f"{min(clashes)!r} is both a column and an option of the reward {self.name}: rename one.")
        given = [*_TRAINER_ARGUMENTS, "environments", "rollouts", *self._columns, *self._options]
        for name, parameter in self._parameters.items():
            if rows and parameter.default is parameter.empty and name not in given:
                raise RewardError(
                    f"The reward {self.name} needs {name!r}, which is neither a column nor one of its options."
                    + suggest(name, given)
                )
        return [True] * len(rows)

    def _remember_columns(self, rows: Sequence[Row]) -> None:
        """Records the rows' columns. Each is passed to every later call, since a batch of mixed tasks may lack some."""
        self._columns |= {key: None for row in rows for key in row if key not in _NOT_COLUMNS}

    def start(self, inputs: RewardInputs) -> Callable[[], list[Outcome]]:
        self._remember_columns(inputs.rows)
        parameter = None if "rollouts" in self._columns | self._options else self._parameters.get("rollouts")
        if parameter and parameter.default is parameter.empty and inputs.rows and not inputs.rollouts:
            raise RewardError(f"The reward {self.name} needs `rollouts`, which saved texts lack. Use `rl-dlm eval`.")
        finish = self._call(inputs, range(len(inputs.rows)))

        def outcomes() -> list[Outcome]:
            try:
                return finish()
            except _CallFailed as failure:
                return self._isolate(inputs, failure)

        return outcomes

    def _isolate(self, inputs: RewardInputs, failure: _CallFailed) -> list[Outcome]:
        """Calls the function on each sample alone to find those that fail, then grades the others together."""
        count = len(inputs.rows)
        if count == 1:
            return [Failure(failure.reason)]
        outcomes: dict[int, Outcome] = {}
        hangs = 0
        for index in range(count):
            try:
                self._call(inputs, [index], log=False)()
                hangs = 0
            except _CallFailed as alone:
                also = "" if alone.reason == failure.reason else f" On the whole batch, {failure.reason}"
                outcomes[index] = Failure(alone.reason + also)
                hangs += alone.hung
                if self._stop:
                    return [outcomes.get(at) for at in range(count)]
                if hangs == _MAX_HANGS:
                    return [outcomes[index]] * count
        if not self._stop and (rest := [index for index in range(count) if index not in outcomes]):
            try:
                outcomes.update(zip(rest, self._call(inputs, rest)(), strict=True))
            except _CallFailed as again:
                failure = again
        whole = Failure(f"{failure.reason} No sample fails alone, so the fault lies with the whole batch of {count}.")
        return [outcomes.get(index, whole) for index in range(count)]

    def _call(self, inputs: RewardInputs, indices: Sequence[int], log: bool = True) -> Callable[[], list[Outcome]]:
        metrics: list[tuple[str, float]] = []
        extras: dict[str, list[Any]] = {}
        arguments = self._arguments(inputs, indices) | {
            "log_metric": lambda name, value: metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: extras.setdefault(str(column), []).extend(values),
        }
        if not self._has_kwargs:
            arguments = {key: value for key, value in arguments.items() if key in self._parameters}

        def run() -> Any:
            result = self._function(**arguments)
            return list(result) if inspect.isgenerator(result) else result

        result = self._catch_failure(partial(call_with_timeout, run, self._timeout))
        pending = start_coroutine(result, self._timeout) if inspect.isawaitable(result) else None

        def finish() -> list[Outcome]:
            outcomes = _read_rewards(
                self._catch_failure(pending) if pending else result, [*map(inputs.response_length, indices)]
            )
            if log:
                for name, value in metrics:
                    inputs.metrics.setdefault(name, []).append(value)
                for column, values in extras.items():
                    merged = inputs.extras.setdefault(column, [None] * len(inputs.rows))
                    for index, value in zip(indices, values, strict=False):
                        merged[index] = value
            return list(map(_with_verdict, outcomes)) if self.gives_verdicts else outcomes

        return finish

    def _catch_failure(self, call: Callable[[], Any]) -> Any:
        """Returns the call's result, or else a _CallFailed that says how it failed."""
        try:
            return call()
        except RewardTimeout:
            return _CallFailed(f"it did not return in {self._timeout:g} s (its `timeout`).", hung=True)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return _CallFailed(f"it {_describe(error)}.")

    def _arguments(self, inputs: RewardInputs, indices: Sequence[int]) -> dict[str, Any]:
        rows = [inputs.rows[index] for index in indices]
        prompts = [row.get("prompt", "") for row in rows]
        has_environments = any(each is not None for each in inputs.environments)
        wants_rollouts = inputs.rollouts and "rollouts" in self._parameters  # a column or an option of that name wins
        return {
            **({"rollouts": [inputs.rollouts[index] for index in indices]} if wants_rollouts else {}),
            **{key: [row.get(key) for row in rows] for key in self._columns},
            **self._options,
            "prompts": prompts,
            "completions": [
                inputs.messages_of(index)
                or ([{"role": "assistant", "content": inputs.texts[index]}] if is_chat(prompt) else inputs.texts[index])
                for index, prompt in zip(indices, prompts, strict=True)
            ],
            "completion_ids": None if inputs.ids is None else [list(inputs.ids[index]) for index in indices],
            "trainer_state": inputs.trainer_state,
            **({"environments": [inputs.environments[index] for index in indices]} if has_environments else {}),
        }


def _parameters(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """Returns the function's named parameters, and whether it has `**kwargs`."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # compiled code may have no signature
        return {}, True
    named = {each.name: each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    return named, any(each.kind is each.VAR_KEYWORD for each in found)


def _describe(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).parent != Path(__file__).parent
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"raised {excerpt(error, 400)}{place}"


def _read_rewards(result: Any, lengths: Sequence[int | None]) -> list[Outcome]:
    """Reads a call's result. `lengths` counts each completion's response tokens, if they are known."""
    if isinstance(result, _CallFailed):
        raise result
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise _CallFailed(f"it returned {excerpt(result)}, not a list with one reward per completion.")
    if len(values) != (count := len(lengths)):
        raise _CallFailed(f"it returned {len(values)} rewards for {count} completion{'s' * (count != 1)}.")
    return [_read_entry(value, length) for value, length in zip(values, lengths, strict=True)]


def _read_entry(value: Any, length: int | None) -> Outcome:
    """Reads one completion's reward: nothing, a number, or a number for each response token."""
    listed = value.tolist() if getattr(value, "ndim", 0) == 1 and len(value) > 1 else value
    if not isinstance(listed, list | tuple) or length is None:
        return None if value is None else _read_reward(value)
    if len(listed) != length:
        return Failure(f"it returned {len(listed)} values for a completion that has {length} response_ids.")
    scores = list(map(_read_reward, listed))
    by_token = [each.reward for each in scores if isinstance(each, Score)]
    return next((each for each in scores if isinstance(each, Failure)), None) or Score(
        mean(by_token), by_token=by_token
    )


def _with_verdict(outcome: Outcome) -> Outcome:
    # Parts that add up to 1 may fall a rounding step short of it.
    return outcome._replace(correct=outcome.reward >= 1 - 1e-6) if isinstance(outcome, Score) else outcome


def _read_reward(value: Any) -> Score | Failure:
    try:
        number = float(value) if hasattr(value, "__float__") else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if abs(number) <= MAX_REWARD:
        return Score(number)
    return Failure(f"it returned {excerpt(value)}. A reward is None or a finite number of size up to {MAX_REWARD:g}.")
