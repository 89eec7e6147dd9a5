"""Loads what the `turns` section names: a `respond` function, tools, and environments in the manner of TRL's."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from transformers.utils import get_json_schema

from rl_dlm.episodes.bundled_tools import Sandbox, calculator, respond_with_calculator
from rl_dlm.episodes.calling import Failed, call_all
from rl_dlm.errors import UserError, excerpt, suggest
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.turns import TurnsConfig
from rl_dlm.rewards.cells import Row
from rl_dlm.rewards.config import RewardConfig
from rl_dlm.rewards.grader import Grader
from rl_dlm.user_functions import Choice, Function, call, function_of, name_of

Schema = dict[str, Any]
BATCH_SECONDS = 86_400.0  # each call of `get_reward` has a timeout, so the batch needs none


def _methods(environment: Any) -> list[Function]:
    """Returns the methods that are tools. They are found on the class, so that no property is run."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction) if not name.startswith("_"))
    return [getattr(environment, name) for name in names if name not in ("reset", "get_reward")]


def _schemas(tools: Iterable[Function]) -> list[Schema]:
    schemas: dict[str, Schema] = {}
    for tool in tools:
        try:
            schema = get_json_schema(tool)
        except Exception as error:
            raise UserError(
                f"The tool {name_of(tool)} cannot be described to the model: {str(error).rstrip('.')}. Give a function "
                "with type hints, and a docstring whose `Args:` section has a line for each argument."
            ) from None
        if schemas.setdefault(tool.__name__, schema) is not schema:
            raise UserError(f"Two tools are named {tool.__name__}. Rename one.")
    return list(schemas.values())


def _reward(kind: type[Any], config: TurnsConfig) -> RewardConfig:
    """Makes a reward of a class's `get_reward`. It does not apply to the episodes of another class."""

    def reward(environments: Sequence[Any], **_: Any) -> list[Any]:
        values = call_all([each.get_reward if type(each) is kind else lambda: None for each in environments], config)
        if failure := next((value for value in values if isinstance(value, Failed)), None):
            raise UserError(f"get_reward failed: {failure}")
        return values

    reward.__name__ = kind.__name__
    return RewardConfig(name=reward, timeout=BATCH_SECONDS)


class Toolbox:
    """Holds the functions that answer the model, and the instances of environments, which all batches share."""

    def __init__(self, config: TurnsConfig) -> None:
        self.config = config
        self._sandbox = Sandbox(config.sandbox, config.timeout) if "python" in config.tools else None
        self._tools = list(map(self._tool, config.tools))
        self.respond = None if config.respond is None else self._responder(config.respond)
        self._instances = {name: [self._new(name)] for name in config.environments}
        firsts = {name: each[0] for name, each in self._instances.items()} or {None: None}
        self.schemas = {name: _schemas(self._functions(first)) for name, first in firsts.items()}
        """The tools' descriptions, by the name of the environment."""
        kinds = dict.fromkeys(type(first) for first in firsts.values() if hasattr(first, "get_reward"))
        self.rewards = [_reward(kind, config) for kind in kinds]

    def _tool(self, choice: Choice) -> Function:
        if choice == "python" and self._sandbox:
            return self._sandbox.tool
        return calculator if choice == "calculator" else function_of(choice)

    def _responder(self, choice: Choice) -> Function:
        return respond_with_calculator if choice == "calculator" else function_of(choice)

    def _new(self, name: str | None) -> Any:
        environment = call("environment", factory := self.config.environments[name])
        if not callable(getattr(environment, "reset", None)):
            raise UserError(f"The environment {name_of(factory)} has no method `reset(**row)`. Add one.")
        _schemas(self._functions(environment))
        return environment

    def _functions(self, environment: Any) -> list[Function]:
        return self._tools if environment is None else [*self._tools, *_methods(environment)]

    def tools(self, environment: Any) -> dict[str, Function]:
        """Returns the tools of an episode in this environment, which may be None, by name."""
        return {tool.__name__: tool for tool in self._functions(environment)}

    def environment_name(self, row: Row) -> str | None:
        if not isinstance(self.config.environment, dict):
            return None
        if not isinstance(name := row.get("environment"), str) or name not in self._instances:
            advice = suggest(str(name), self.config.environment)
            raise UserError(f"Its `environment` is {excerpt(name)}, and there is none of that name.{advice}")
        return name

    def schemas_for(self, row: Row) -> list[Schema]:
        return self.schemas[self.environment_name(row)]

    def environments(self, rows: Sequence[Row]) -> list[Any]:
        """Returns an instance for each row's episode. It may have served an earlier batch, so reset it."""
        unused = {name: [*each] for name, each in self._instances.items()}
        chosen = []
        for name in map(self.environment_name, rows):
            if not unused[name]:
                self._instances[name].append(new := self._new(name))
                unused[name].append(new)
            chosen.append(unused[name].pop(0))
        return chosen

    def discard(self, environment: Any) -> None:
        """Keeps an instance from later episodes, since a call that hung may still change it."""
        for instances in self._instances.values():
            instances[:] = [each for each in instances if each is not environment]


def toolbox_and_grader(recipe: Recipe) -> tuple[Toolbox | None, Grader | None]:
    """Loads a recipe's `turns` and its rewards, which include the environments' own. It needs no model."""
    toolbox = Toolbox(recipe.turns) if recipe.turns else None
    rewards = [*recipe.rewards, *(toolbox.rewards if toolbox else ())]
    return toolbox, Grader(rewards, recipe.training.on_reward_error) if rewards else None
