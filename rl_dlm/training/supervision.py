"""What `sft` trains on, for each objective that adds nothing to the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from rl_dlm.continuous.correction import ordinary_ids
from rl_dlm.errors import UserError
from rl_dlm.estimators import multi_tf
from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.randomness import Key, generator
from rl_dlm.training.config import SupervisedConfig

Item = tuple[Response, Key]


@dataclass
class Supervision:
    """The estimator's negative log-likelihood. `responses` are the training set's."""

    model: DiffusionLM
    config: SupervisedConfig
    responses: Sequence[Response]

    def __post_init__(self) -> None:
        self.objective: Any = self.config.objective
        self.prepare()

    def prepare(self) -> None:
        """Refuses a model that does not suit, and adds what the objective trains."""

    def learning_rates(self) -> dict[nn.Parameter, float | None]:
        """For the parameters that may have their own. None stands for `training.learning_rate`."""
        return {}

    def plans(self, items: Sequence[Item], scorer: Scorer) -> list[Plan]:
        return [plan for response, key in items for plan in plan_group(self.config.estimator, [response], key)]

    def loss(self, items: Sequence[Item], scorer: Scorer) -> Tensor:
        """A sum, which the trainer divides by the batch's response tokens."""
        return -scorer(self.plans(items, scorer)).total().sum()

    def held_out(self, items: Sequence[Item], scorer: Scorer) -> dict[str, Tensor]:
        return {"loss": self.loss(items, scorer)}

    def require(self, block_causal: bool) -> None:
        if self.model.spec.block_causal != block_causal:
            wanted = "block-causal" if block_causal else "bidirectional"
            raise UserError(
                f"objective: {self.objective.name} needs a {wanted} model. Set model.attention, or another model."
            )


class MultiTF(Supervision):
    def prepare(self) -> None:
        self.require(block_causal=True)

    def plans(self, items: Sequence[Item], scorer: Scorer) -> list[Plan]:
        config, plans = self.objective, []
        for response, key in items:
            rng, blocks = generator("masks", key), len(response.blocks)
            layouts = multi_tf.systematic_layouts(blocks, config.largest_group)
            layouts += [multi_tf.random_layout(blocks, config.largest_group, rng) for _ in range(config.random_layouts)]
            if config.layouts == "one":
                layouts = [layouts[rng.integers(len(layouts))]]
            for layout in layouts:
                plans.append(
                    Plan(response, multi_tf.layout_views(response, layout, rng, config.round_up, config.weighted))
                )
        if not config.self_denoising:
            return plans
        picks = scorer.likeliest(plans)[0].cpu().numpy()
        parts = iter(np.split(picks, np.cumsum([len(view.scored) for plan in plans for view in plan.views], dtype=int)))
        return [multi_tf.with_self_denoising(plan, [next(parts) for _ in plan.views]) for plan in plans]

    def loss(self, items: Sequence[Item], scorer: Scorer) -> Tensor:
        plans = self.plans(items, scorer)
        return -scorer(plans).total().sum() * len(items) / max(1, len(plans))


class Replacement(Supervision):
    def prepare(self) -> None:
        self.require(block_causal=False)
        self.vocabulary = ordinary_ids(self.model)

    def plans(self, items: Sequence[Item], scorer: Scorer) -> list[Plan]:
        plans = []
        for response, key in items:
            rng, length = generator("masks", key), len(response)
            ids = response.canvas[response.prompt_length :].copy()
            replaced = np.flatnonzero(rng.random(length) < rng.uniform(0, self.objective.largest_share))
            ids[replaced] = rng.choice(self.vocabulary, len(replaced))
            ids[np.flatnonzero(rng.random(length) < rng.random())] = response.spec.mask_id
            plans.append(Plan(response, [View(response.prompt_length, ids, response.positions, np.ones(length))]))
        return plans
