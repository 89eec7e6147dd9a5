"""Training on preference pairs, with the plans and the scorer of RL."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from rl_dlm.episodes.examples import Example
from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.references import without_padding
from rl_dlm.objectives.inputs import Loss
from rl_dlm.objectives.vrpo import vrpo
from rl_dlm.objectives.vrpo_config import VrpoConfig
from rl_dlm.randomness import Key
from rl_dlm.recipe.config import Recipe
from rl_dlm.training.runtime import Runtime
from rl_dlm.training.setup import Rows
from rl_dlm.training.supervised import Supervised

COLUMNS = ("chosen", "rejected")


class Pair(NamedTuple):
    """Holds the model's turns in the chosen reply, and those in the rejected one."""

    chosen: list[Response]
    rejected: list[Response]


class PreferenceTraining(Supervised):
    """Scores pairs under the policy and its reference, on the same masks, and applies VRPO."""

    unit = "pair"

    @classmethod
    def prepare(cls, recipe: Recipe, rows: Rows, runtime: Runtime) -> None:
        for number, row in enumerate([*rows.train, *rows.held_out], 1):
            if not all(isinstance(row.get(column), str | list) for column in COLUMNS):
                raise UserError(
                    f"Row {number} has no `chosen` and `rejected` texts. Its columns are: {', '.join(row)}. "
                    "Set data.task=preference."
                )

    def lay_out(self, example: Example) -> list[Pair] | None:
        sides = [self.responses(example, name) or [] for name in COLUMNS]
        if self.recipe.sampling.stop_at_eos:  # the padding says nothing of which reply is better
            sides = [list(map(without_padding, turns)) for turns in sides]
        return [Pair(*sides)] if all(sides) else None

    def count(self, targets: Iterable[Pair]) -> int:
        return len(list(targets))

    def plans_of(self, item: tuple[Pair, Key]) -> list[Plan]:
        pair, key = item
        return plan_group(self.recipe.estimator, [*pair.chosen, *pair.rejected], key)

    def loss(self, items: Sequence[tuple[Pair, Key]]) -> Loss:
        assert self.setup.reference is not None and isinstance(self.recipe.objective, VrpoConfig)
        plans = [plan for item in items for plan in self.plans_of(item)]
        reference = self.setup.reference.scores(self.scorer, plans)
        turns = [len(side) for pair, _ in items for side in pair]
        return Loss.summed(*vrpo(self.scorer(plans), reference, turns, self.recipe.objective))

    def eval_losses(self, items: Sequence[tuple[Pair, Key]]) -> Mapping[str, Tensor]:
        loss = self.loss(items)
        return {"loss": loss.total, **loss.metrics}
