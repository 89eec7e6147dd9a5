"""Training on preference pairs, with the plans and the scorer of RL."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from rl_dlm.episodes.examples import Example
from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.references import reference_response
from rl_dlm.objectives.inputs import Loss
from rl_dlm.objectives.vrpo import vrpo
from rl_dlm.objectives.vrpo_config import VrpoConfig
from rl_dlm.randomness import Key
from rl_dlm.recipe.config import Recipe
from rl_dlm.training.runtime import Runtime
from rl_dlm.training.setup import Rows
from rl_dlm.training.supervised import Supervised

COLUMNS = ("chosen", "rejected")
Pair = list[Response]
"""The chosen response, then the rejected one."""


class PreferenceTraining(Supervised):
    """Scores pairs under the policy and its reference, on the same masks, and applies VRPO."""

    unit = "pair"

    @classmethod
    def prepare(cls, recipe: Recipe, rows: Rows, runtime: Runtime) -> None:
        for number, row in enumerate([*rows.train, *rows.held_out], 1):
            if not all(isinstance(row.get(column), str) for column in COLUMNS):
                raise UserError(
                    f"Row {number} has no `chosen` and `rejected` texts. Its columns are: {', '.join(row)}. "
                    "Set data.task=preference."
                )

    def lay_out(self, example: Example) -> Pair | None:
        chosen, rejected = (reference_response(self.sampler, example.prompt_ids, example.row[name]) for name in COLUMNS)
        return [chosen, rejected] if chosen and rejected else None

    def count(self, targets: Iterable[Pair]) -> int:
        return len(list(targets))

    def plans_of(self, item: tuple[Pair, Key]) -> list[Plan]:
        return plan_group(self.recipe.estimator, *item)

    def loss(self, items: Sequence[tuple[Pair, Key]]) -> Loss:
        assert self.setup.reference is not None and isinstance(self.recipe.objective, VrpoConfig)
        plans = [plan for item in items for plan in self.plans_of(item)]
        reference = self.setup.reference.scores(self.scorer, plans)
        return Loss.summed(*vrpo(self.scorer(plans), reference, self.recipe.objective))

    def eval_losses(self, items: Sequence[tuple[Pair, Key]]) -> Mapping[str, Tensor]:
        loss = self.loss(items)
        return {"loss": loss.total, **loss.metrics}
