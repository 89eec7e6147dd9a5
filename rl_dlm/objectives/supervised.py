"""The loss of `sft`: the estimator's negative log-likelihood, and the base of the methods' own objectives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.extra_weights import SUBMODULE_NAME, ExtraWeights
from rl_dlm.randomness import Key

Item = tuple[Response, Key]
"""A reference response, and the key of the noise that it is trained under."""


@dataclass
class SupervisedObjective:
    """Minimises the estimator's negative log-likelihood of reference responses."""

    model: DiffusionLM
    section: Any = None
    """The recipe's `objective` section, for a method's subclass."""
    estimator: EstimatorConfig = field(default_factory=EstimatorConfig)
    seed: int = 0
    batch_size: int = 1
    training_set: Sequence[Response] = ()

    def __post_init__(self) -> None:
        self.prepare()

    def prepare(self) -> None:
        """Refuses a model that does not suit, and adds the extra weights that the objective trains."""

    def learning_rates(self) -> dict[nn.Parameter, float | None]:
        """Returns the parameters that have their own learning rate. None stands for `training.learning_rate`."""
        return {}

    def plans(self, items: Sequence[Item], scorer: Scorer) -> list[Plan]:
        return [plan for response, key in items for plan in plan_group(self.estimator, [response], key)]

    def typical_plan(self, item: Item) -> Plan:
        """Returns a plan that takes about the positions of the item's own, without running the model."""
        response, key = item
        if self.section is None or self.section.uses_estimator:
            return plan_group(self.estimator, [response], key)[0]
        return Plan(response, [response.view(response.positions, 1.0)])

    def loss(self, items: Sequence[Item], scorer: Scorer) -> Tensor:
        """Returns the items' summed loss, which the loop divides by the global batch's response tokens."""
        return self.plan_losses(items, scorer).sum()

    def plan_losses(self, items: Sequence[Item], scorer: Scorer) -> Tensor:
        """Returns the [plans] negative log-likelihoods. Unless a subclass makes other plans, an item has one."""
        return -scorer(self.plans(items, scorer)).total()

    def eval_losses(self, items: Sequence[Item], scorer: Scorer) -> dict[str, Tensor]:
        """Returns the summed losses that an evaluation reports, by name."""
        return {"loss": self.loss(items, scorer)}

    def attach(self, extra: ExtraWeights) -> None:
        """Adds extra weights to the model, so that they are trained and saved with it."""
        self.model.set_extra_weights(extra)
        self.model.backbone.add_module(SUBMODULE_NAME, extra)

    def require_attention(self, block_causal: bool) -> None:
        if self.model.spec.attention != ("block_causal" if block_causal else "bidirectional"):
            wanted = "block-causal" if block_causal else "bidirectional"
            raise UserError(
                f"objective: {self.section.name} needs a {wanted} model. Set model.attention, or another model."
            )

    def require_same(self, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        """Refuses keys of the section that differ from those with which the model's extra weights were made."""
        if differences := [f"objective.{key}={stored[key]}" for key in wanted if stored[key] != wanted[key]]:
            raise UserError(f"This model was made with {', '.join(differences)}. Set that, or start from its base.")
