"""The work that the benchmark times, ours and the baselines', and the fewest positions that it must compute."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_dlm.analysis.bench.baselines import block_pass, d1_losses, uncached_sampling
from rl_dlm.analysis.bench.config import BenchConfig
from rl_dlm.episodes.generate import generate
from rl_dlm.estimators.chunking import chunk_whole
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.merging import lora_merged
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.objectives.grpo import make_grpo
from rl_dlm.objectives.inputs import LossInputs
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.rollout.rollout import Rollout

Floor = tuple[int, int]
"""Positions through the body and through the head."""


@dataclass
class Workload:
    """Random prompts, completions and advantages: none of them changes what a step costs."""

    model: DiffusionLM
    config: BenchConfig
    estimator: EstimatorConfig = field(default_factory=EstimatorConfig)

    def __post_init__(self) -> None:
        config, rng = self.config, np.random.default_rng(0)
        self.rows, self.blocks = config.prompts * config.group_size, config.new_tokens // config.block_size
        vocabulary = np.setdiff1d(np.arange(self.model.backbone.config.vocab_size), [self.model.spec.mask_id])
        self.prompts = rng.choice(vocabulary, (config.prompts, config.prompt_tokens))
        completions = rng.choice(vocabulary, (self.rows, config.new_tokens))
        self.texts = np.concatenate([self.prompts.repeat(config.group_size, axis=0), completions], axis=1)
        self.advantages = torch.tensor(rng.normal(size=self.rows), dtype=torch.float32, device=self.model.device)
        self.rng = torch.Generator(self.model.device).manual_seed(0)
        self.bare_seconds: list[float] = []

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.model.device)

    def rollout(self, cache: Any = "exact", compile: bool = False) -> list[Rollout]:
        config = self.config
        lengths = {"max_new_tokens": config.new_tokens, "block_size": config.block_size, "batch_size": self.rows}
        sampling = SamplingConfig(
            **lengths,
            steps_per_block=config.steps_per_block,
            order="confidence",
            stop_at_eos=False,
            cache=cache,
            compile=compile,
        )
        with lora_merged(self.model):
            return generate(self.model, self.prompts.tolist(), sampling, config.group_size)

    def plain_rollout(self) -> Tensor:
        config = self.config
        prompts = self.tensor(self.texts[:, : config.prompt_tokens])
        texts, bare = uncached_sampling(
            self.model, prompts, config.new_tokens, config.block_size, config.steps_per_block, self.rng
        )
        self.bare_seconds.append(bare)
        return texts

    def plans(self, texts: Iterable[Any]) -> list[Plan]:
        config, size = self.config, self.config.group_size
        responses = [
            Response(self.model.spec, np.array(t), config.prompt_tokens, config.block_size, len(t)) for t in texts
        ]
        groups = (responses[first : first + size] for first in range(0, self.rows, size))
        return [plan for i, group in enumerate(groups) for plan in plan_group(self.estimator, group, (0, 0, i))]

    def score(self, texts: Iterable[Any]) -> None:
        self.model.zero_grad()
        scorer, done = Scorer(self.model, positions_per_pass=self.config.positions_per_pass), 0
        for plans in chunk_whole(self.plans(texts), scorer.positions_per_pass):  # the trainer's micro-batches
            scores, advantages = scorer(plans), self.advantages[done : done + len(plans)]
            old, tokens = scores.with_log_probs(scores.log_probs.detach()), self.config.new_tokens
            grpo = make_grpo(ObjectiveConfig(), self.estimator, tokens)
            grpo(LossInputs(scores, old, None, advantages, self.rows, self.rows * tokens))[0].sum().backward()
            done += len(plans)

    def plain_score(self, texts: Tensor, width: int) -> None:
        """Runs a forward and a backward pass for every `width` tokens of the completions."""
        self.model.zero_grad()
        for start in range(self.config.prompt_tokens, texts.shape[1], width):
            noise = torch.rand(self.rows, width, generator=self.rng, device=texts.device)
            masked = noise <= noise[:, :1]  # a size that is uniform from 1 to the width
            (block_pass(self.model, texts, slice(start, start + width), masked) @ self.advantages).backward()

    def plain_updates(self, optimizer: torch.optim.Optimizer) -> None:
        """Makes a batch's updates, with a pass for each block."""
        for _ in range(self.config.updates_per_batch):
            self.plain_score(self.tensor(self.texts), self.config.block_size)
            optimizer.step()

    def d1_updates(self, optimizer: torch.optim.Optimizer) -> None:
        """Makes a batch's updates as d1 does."""
        texts, config = self.tensor(self.texts), self.config
        self.model.zero_grad()
        for loss in d1_losses(
            self.model, texts, config.prompt_tokens, self.advantages, config.updates_per_batch, self.rng
        ):
            loss.backward()
            optimizer.step()
            self.model.zero_grad()

    def rollout_floor(self, cache: str = "exact") -> Floor:
        config = self.config
        size, steps, length = config.block_size, config.steps_per_block, self.texts.shape[1]
        masked = sum(size - step * (size // steps) - min(step, size % steps) for step in range(steps))
        if self.model.spec.block_causal:
            # A group shares its prompt and its first step, and the last block is never cached.
            shared = config.prompt_tokens + size
            body = config.prompts * shared + self.rows * ((steps + 1) * config.new_tokens - 2 * size)
        else:
            later = {"exact": length, "prefix": (config.new_tokens + size) / 2, "dual": size}[cache]
            # A group shares its first step.
            shared = 0 if self.model.is_encoder else (self.rows - config.prompts) * length
            body = round(self.rows * self.blocks * (length + (steps - 1) * later)) - shared
        return body, self.rows * self.blocks * masked

    @cached_property
    def scoring_floor(self) -> Floor:
        config = self.config
        head = sum(len(view.scored) for plan in self.plans(self.texts) for view in plan.views)
        if self.model.spec.block_causal:
            return config.prompts * config.prompt_tokens + self.rows * (2 * config.new_tokens - config.block_size), head
        return self.texts.size * self.blocks, head
