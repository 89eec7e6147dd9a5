"""The trainer whose step the benchmark times: the real loop, with a bundled recipe's sampler and estimator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch

from rl_dlm.analysis.bench.workload import Floor, Workload
from rl_dlm.analysis.meter import Work
from rl_dlm.estimators.chunking import count_positions
from rl_dlm.models.config import LoraSettings
from rl_dlm.models.lora import lora_config
from rl_dlm.recipe.load import load_recipe
from rl_dlm.rollout.step import chooses_before_drawing
from rl_dlm.training.metrics.progress import ProgressDisplay
from rl_dlm.training.rl.policy_gradient import PolicyGradient
from rl_dlm.trl.config import DiffusionGRPOConfig
from rl_dlm.trl.trainer import DiffusionGRPOTrainer

# The second is for the models that have no approximate cache: block-causal ones, and masked LMs.
CACHED_RECIPE, EXACT_RECIPE = "llada-gsm8k", "llada2-mini-math"


def distinct_rewards(completions: Sequence[str], **_: Any) -> list[float]:
    """Gives no completion its group's mean reward, so that the update skips none."""
    return [index**0.5 for index in range(len(completions))]


class BenchTrainer(DiffusionGRPOTrainer):
    """Trains on one batch of the workload's prompts in each call, and saves nothing."""

    def __init__(self, work: Workload, folder: str) -> None:
        model, sizes = work.model, work.config
        recipe = load_recipe(EXACT_RECIPE if model.spec.block_causal or model.is_encoder else CACHED_RECIPE)
        lengths = {"max_new_tokens": sizes.new_tokens, "block_size": sizes.block_size, "batch_size": work.rows}
        self.work, self.dtype = work, model.dtype
        self.config = DiffusionGRPOConfig(
            output_dir=folder,
            sampling=dict(recipe.sampling)
            | lengths
            | {"steps_per_block": sizes.steps_per_block, "stop_at_eos": False, "stop": None},
            estimator=recipe.estimator,
            objective={"group_size": sizes.group_size, "updates_per_batch": sizes.updates_per_batch},
            prompts_per_step=sizes.prompts,
            max_steps=sizes.updates_per_batch,
            learning_rate=1e-6,
            positions_per_pass=sizes.positions_per_pass,
            extra={"save_strategy": "no"},
        )
        rows = [{"prompt": prompt} for prompt in work.prompts.tolist()]
        lora = lora_config(model, LoraSettings(r=sizes.lora_rank)) if sizes.lora_rank else None
        super().__init__(model, distinct_rewards, self.config, rows, peft_config=lora)
        self.remove_callback(ProgressDisplay)

    @property
    def estimator(self) -> str:
        return self._algorithm.recipe.estimator.label

    def run_batch(self) -> None:
        self._is_trained = False  # a step takes as long from any weights
        self.train(overwrite=True)

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Leaves out the save that ends a run, which is no part of a step."""

    def in_its_precision(self, baseline: Work) -> Work:
        """Makes a baseline compute in the trainer's dtype, also where that has raised trained weights to float32."""
        return torch.autocast(self.policy.device.type, torch.bfloat16, self.policy.dtype != self.dtype)(baseline)

    def floor(self) -> Floor:
        """Returns the positions that the last batch's rollouts and updates had to compute."""
        sampling, updates = self.config.sampling, self.config.objective.updates_per_batch
        plans = [turn.plan for turn in cast(PolicyGradient, self._algorithm).batch.turns if turn.plan]
        body, head = self.work.rollout_floor(sampling.cache)
        if chooses_before_drawing(sampling):
            head = self.work.rows * sampling.max_new_tokens
        scored = sum(len(view.scored) for plan in plans for view in plan.views)
        return body + updates * count_positions(plans), head + updates * scored
