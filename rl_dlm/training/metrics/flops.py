"""Counts the FLOPs of sampling and of updates from rollouts and plans, on the host.

It counts matrix products and attention, passes that are run again included, and no padding.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers import Conv1D

from rl_dlm.estimators.chunking import chunk, chunk_whole, count_positions
from rl_dlm.estimators.packing.table import cost_of
from rl_dlm.estimators.plan import Plan
from rl_dlm.estimators.teachers import Teacher
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.extra_weights import SUBMODULE_NAME
from rl_dlm.models.last_mlp import last_layer
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.rollout.cache import entry_shape
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.step import chooses_before_drawing


def _weights_a_position(module: nn.Module, experts_a_token: int) -> int:
    """Counts the module's own weights that multiply one position. ZeRO-3 and 4 bits both hide a weight's shape."""
    if isinstance(module, nn.Linear):
        return module.in_features * module.out_features
    if isinstance(module, Conv1D):
        return module.nx * module.nf
    shapes = (getattr(parameter, "ds_shape", parameter.shape) for parameter in module.parameters(recurse=False))
    return sum(experts_a_token * prod(shape[1:]) for shape in shapes if len(shape) == 3)


def _group(rollout: Rollout) -> tuple[tuple[int, ...], int, int, int]:
    return tuple(rollout.prompt_ids), rollout.block_size, rollout.canvas_length, rollout.reused


@dataclass
class Layers:
    """Counts a position's FLOPs in some layers: in all of them, in those that are trained, and in their adapters."""

    flops: int = 0
    trained: int = 0
    adapters: int = 0

    def forward(self, with_adapters: bool = True) -> int:
        return self.flops if with_adapters else self.flops - self.adapters

    def backward(self) -> int:
        # The gradient of a product's input costs as much as the product, and so does that of its weight.
        return self.flops + self.trained


@dataclass
class FlopCounter:
    """Knows what a position costs in one policy, whose trained weights must already be chosen.

    The last layer's MLP and the head run only where a token is predicted. `body` is the rest.
    """

    policy: DiffusionLM
    config: TrainingConfig
    merges: bool
    """Whether sampling runs without the adapters."""
    dropout: bool
    """Whether updates run with dropout."""
    teacher: Teacher | None = None

    def __post_init__(self) -> None:
        backbone = self.policy.backbone
        shape, head = backbone.config, set(backbone.get_output_embeddings().modules())
        # An adapter on stacked experts is added to their weights, once a pass.
        stacked = (layer for layer in backbone.modules() if isinstance(layer, ParamWrapper))
        skipped = {matrix for layer in stacked for matrix in (*layer.lora_A.values(), *layer.lora_B.values())}
        last_mlp = set() if self.policy.is_encoder else set(last_layer(backbone).mlp.modules())
        experts_a_token = getattr(shape, "num_experts_per_tok", None) or getattr(shape, "top_k_experts", 1)
        self.body, self.last_mlp, self.head = Layers(), Layers(), Layers()
        for name, module in backbone.named_modules():
            if module in skipped or SUBMODULE_NAME in name:
                continue
            flops = 2 * _weights_a_position(module, experts_a_token)
            layers = self.head if module in head else self.last_mlp if module in last_mlp else self.body
            layers.flops += flops
            layers.trained += flops * any(parameter.requires_grad for parameter in module.parameters(recurse=False))
            layers.adapters += flops * (".lora_" in name)
        self.pair = 4 * shape.num_hidden_layers * shape.num_attention_heads * entry_shape(shape)[1]
        self._of_teacher = self.teacher and FlopCounter(self.teacher.model, self.config, merges=False, dropout=False)

    def of_rollouts(self, rollouts: Sequence[Rollout], sampling: SamplingConfig) -> float:
        """Counts what the block sampler computes for these rollouts. A server's work is not this process's."""
        if sampling.section.is_remote:
            return 0.0
        spec, body = self.policy.spec, self.body.forward(not self.merges)
        flops = sum(self._of_decoding(rollout, sampling, body) for rollout in rollouts if rollout.response_ids)
        for (prompt, size, canvas_length, reused), count in Counter(map(_group, rollouts)).items():
            if spec.block_causal:
                cached = max(reused, spec.first_block_start(len(prompt), size))
                flops += (cached - reused) * (body + self.pair * (cached + reused) / 2)
            elif not self.policy.is_encoder and not sampling.method:  # one first pass serves the group
                canvas = len(prompt) + canvas_length
                flops -= (count - 1) * canvas * (body + self.pair * canvas)
        return float(flops)

    def _of_decoding(self, rollout: Rollout, sampling: SamplingConfig, body: int) -> float:
        spec, size, prompt = self.policy.spec, rollout.block_size, len(rollout.prompt_ids)
        canvas, revealed = prompt + rollout.canvas_length, np.array(rollout.reveal_steps)
        starts = np.arange(spec.first_block_start(prompt, size), prompt + len(revealed), size)  # [blocks]
        borders, ends = (starts - prompt).clip(min=0), np.minimum(starts + size, canvas)
        first = np.minimum.reduceat(revealed, borders)
        steps = np.maximum.reduceat(revealed, borders) - first + 1
        if spec.block_causal:  # a block's first step also writes the block before it to the cache
            flops = ((steps + (starts > starts[0])) * size) @ (body + self.pair * ends.astype(float))
        elif sampling.cache == "exact":
            flops = rollout.passes * canvas * (body + self.pair * canvas)
        else:
            window = (ends if sampling.cache == "dual" else canvas) - starts + spec.logit_shift
            flops = int((canvas + (steps - 1) * window).sum()) * (body + self.pair * canvas)
        predictions = len(revealed)
        if not chooses_before_drawing(sampling):  # every step reads every mask
            predictions += int(revealed.sum() - first @ np.diff(borders, append=len(revealed)))
        return flops + predictions * (self.last_mlp.forward(not self.merges) + self.head.forward())

    def of_scoring(self, plans: Sequence[Plan]) -> float:
        """Counts one forward pass of the reference policy, which has no adapters."""
        positions, pairs, scored = self._sizes(plans)
        predicting = self.last_mlp.forward(with_adapters=False) + self.head.forward()
        return positions * self.body.forward(with_adapters=False) + pairs * self.pair + scored * predicting

    def of_update(self, plans: Sequence[Plan]) -> float:
        """Counts the forward and backward passes over these plans, and what the backward pass runs again."""
        positions, pairs, scored = self._sizes(plans)
        finished = positions if self.dropout else scored  # with dropout, none is skipped
        forward = positions * self.body.forward() + pairs * self.pair + finished * self.last_mlp.forward()
        backward = positions * self.body.backward() + 2.5 * pairs * self.pair + finished * self.last_mlp.backward()
        again = 1.0 if self.config.activation_checkpointing else self._chunked_positions(plans) / max(1, positions)
        head = scored * (2 * self.head.forward() + self.head.backward())
        return (1 + again) * forward + backward + head + self._of_teaching(plans, scored)

    def _of_teaching(self, plans: Sequence[Plan], scored: int) -> float:
        """Counts the teacher's pass, and its head, which runs twice for each of the student's `scored` entries."""
        if not (self.teacher and (counter := self._of_teacher)):
            return 0.0
        positions, pairs, taught = counter._sizes([self.teacher.plan(plan).plan for plan in plans if plan.views])
        body = positions * counter.body.forward() + pairs * counter.pair + taught * counter.last_mlp.forward()
        return body + 2 * scored * counter.head.forward()

    def _sizes(self, plans: Sequence[Plan]) -> tuple[int, float, int]:
        """Counts the positions through the body, the attended pairs, and the positions through the head."""
        positions = sum(map(count_positions, chunk_whole(plans, self.config.positions_per_pass)))
        return (
            positions,
            sum(cost_of(plan).attention_pairs for plan in plans),
            sum(len(v.scored) for plan in plans for v in plan.views),
        )

    def _chunked_positions(self, plans: Sequence[Plan]) -> int:
        """Counts the positions that run again because their completion is too large for one pass."""
        limit = self.config.positions_per_pass
        large = (plan for plan in plans if count_positions([plan]) > limit)
        return sum(count_positions(each) for plan in large for each in chunk([plan], limit)[:-1])
