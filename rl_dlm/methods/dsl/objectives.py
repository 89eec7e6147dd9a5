"""DSL's training objective, and the replacement objective that it is compared with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Plan, View
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.methods.dsl.channel import noised, training_snrs
from rl_dlm.methods.dsl.converter import Converter
from rl_dlm.methods.dsl.correction import ordinary_ids
from rl_dlm.methods.dsl.scorer import PathScorer
from rl_dlm.objectives.supervised import Item, SupervisedObjective
from rl_dlm.randomness import generator

COUNTED_TEXTS = 20_000


class DslObjective(SupervisedObjective):
    def prepare(self) -> None:
        self.require_attention(block_causal=False)
        config = self.section
        if self.model.extra_weights is None:
            text = self._training_text() if config.token_prior == "frequency" else None
            self.converter = Converter.new(self.model, config.code_width, config.beta, config.tied, self.seed, text)
        else:
            self.converter = Converter.of(self.model).requires_grad_(True)
            stored: dict[str, Any] = {
                "code_width": self.converter.codes.shape[1],
                "tied": self.converter.mixture is None,
            }
            stored["token_prior"] = "frequency" if "prior_entropy" in self.converter.settings else "uniform"
            self.require_same(stored, {key: getattr(config, key) for key in stored})
            if config.beta != 1:
                raise UserError("objective.beta starts a new converter, and this model has one. Remove it.")
        self.attach(self.converter)

    def _training_text(self) -> Tensor:
        """Joins the responses, or an evenly spaced part of a large set, as [tokens] ids."""
        counted = self.training_set[:: len(self.training_set) // COUNTED_TEXTS + 1]
        return torch.from_numpy(np.concatenate([response.tokens[response.positions] for response in counted]))

    def learning_rates(self) -> dict[nn.Parameter, float | None]:
        return dict.fromkeys(self.converter.parameters(), self.section.new_learning_rate)

    def plans(self, items: Sequence[Item], scorer: Scorer) -> list[Plan]:
        """Gives each response a path of one noisy state, from which all of its tokens are predicted."""
        plans = []
        for response, key in items:
            rng = generator("masks", key)
            codes = self.converter.codes[response.tokens[response.positions]].float().cpu().numpy()
            snrs = training_snrs(len(codes), rng, self.section.snr_per == "text")
            z = noised(codes, self.converter.snr_scale * snrs, rng)
            plans.append(
                Plan(replace(response, method_state={"path": z[None]}), [response.view(response.positions, 1.0)])
            )
        return plans

    def loss(self, items: Sequence[Item], scorer: Scorer) -> Tensor:
        return super().loss(items, PathScorer(**vars(scorer)))


class ReplacementObjective(SupervisedObjective):
    def prepare(self) -> None:
        self.require_attention(block_causal=False)
        self.vocabulary = ordinary_ids(self.model)

    def plans(self, items: Sequence[Item], scorer: Scorer) -> list[Plan]:
        plans = []
        for response, key in items:
            rng, length = generator("masks", key), len(response)
            ids = response.canvas[response.prompt_length :].copy()
            replaced = np.flatnonzero(rng.random(length) < rng.uniform(0, self.section.largest_share))
            ids[replaced] = rng.choice(self.vocabulary, len(replaced))
            ids[np.flatnonzero(rng.random(length) < rng.random())] = response.spec.mask_id
            plans.append(Plan(response, [View(response.prompt_length, ids, response.positions, np.ones(length))]))
        return plans
