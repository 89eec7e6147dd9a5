"""Estimates a run's memory on each device, and on disk.

What lasts (weights, gradients, the optimiser) follows from the parameters' shapes. What a phase adds is counted while
the run's own sampler and scorer work on the meta device, on the run's heaviest rows.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from math import ceil
from statistics import median_low
from typing import cast

import peft
import torch
from torch import nn
from transformers import Adafactor

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.rollout.sampler import make_sampler
from rl_dlm.training.dry_run.meta_backend import MetaBackend
from rl_dlm.training.dry_run.meta_device import LiveBytes
from rl_dlm.training.dry_run.workload import Pass, Shards, Workload, evaluation_count
from rl_dlm.training.metrics.usage import GB
from rl_dlm.user_functions import is_custom

NF4_BYTES = 0.5 + 4 / 64  # four bits, and a float32 scale for every 64 weights
# The optimisers whose state is counted by making a step. Any other but an 8-bit one counts as AdamW.
STEPPED = (Adafactor, torch.optim.SGD, torch.optim.Adagrad, torch.optim.RMSprop)


def state_bytes(frozen: int, trained: int, weight_bytes: int, stage: int, processes: int) -> dict[str, float]:
    """Sizes weights, gradients and optimiser. `stage` is ZeRO's, or 0 without it, where what trains is float32."""
    own = weight_bytes if stage else 4
    # Adam's two moments, and under ZeRO a float32 copy of the weights.
    optimizer = 12 / processes if stage else 8
    return {
        "weights": (frozen * weight_bytes + trained * own) / (processes if stage == 3 else 1),
        "gradients": trained * own / (processes if stage >= 2 else 1),
        "optimizer": trained * optimizer,
    }


def _quantised(policy: DiffusionLM) -> list[int]:
    """Lists the sizes of the matrices that are held in 4 bits: every frozen linear layer but the head."""
    backbone = policy.backbone
    if not getattr(backbone, "is_loaded_in_4bit", False):
        return []
    layers = {layer for layer in backbone.modules() if isinstance(layer, nn.Linear)}
    body = layers - set(backbone.get_output_embeddings().modules())
    return [layer.weight.numel() for layer in body if not layer.weight.requires_grad]


def _weight_bytes(model: DiffusionLM, size: int) -> float:
    """Sizes a model's weights, of which each takes `size` bytes unless it is held in 4 bits."""
    return sum(each.numel() for each in model.parameters()) * size - sum(_quantised(model)) * (size - NF4_BYTES)


def _in_gigabytes(sizes: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{size / GB:.4g}") for name, size in sizes.items()}


class _EnoughPasses(Exception):
    pass


@dataclass
class MemoryEstimate:
    """Sizes a workload. Call it inside `live`, with a backend that is prepared."""

    workload: Workload
    live: LiveBytes

    def __post_init__(self) -> None:
        self.algorithm, self.recipe, self.processes = (
            self.workload.algorithm,
            self.workload.recipe,
            self.workload.processes,
        )
        self.backend, self.setup = cast(MetaBackend, self.algorithm.backend), self.algorithm.setup
        self.policy, self.size, self.stage = self.backend.policy, self.backend.dtype.itemsize, self.backend.zero_stage
        self.trained = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        self.trained_count = sum(parameter.numel() for parameter in self.trained)
        self.count = sum(parameter.numel() for parameter in self.policy.parameters())
        self._at_start = self.live.now
        self.operations: dict[str, float] = {}
        """Those of one pass of each phase, once `gigabytes` has run them."""

    def gigabytes(self) -> dict[str, float]:
        """Returns the gigabytes of each use, and the `peak`: those that last, and the largest phase."""
        held, workload = self._lasting(), self.workload
        prompts, samples = workload.eval_prompts(), self.recipe.eval.samples
        evaluate = partial(self._sampling, "evaluation", self.recipe.eval_sampling, prompts, samples)
        with self.backend.kernels.supplied(), torch.compiler.set_stance("force_eager"):
            evaluation = max(evaluate(), self._eval_losses())
            (first_rollout, first_update), (rollout, update) = map(self._step, workload.batches())
            if self.recipe.sampling.compile:  # what its step keeps between batches is there in later evaluations too
                evaluation = max(evaluation, evaluate())
        kept = self.live.now - self._at_start
        self._optimizer_bytes, in_step = self._optimizer()
        held["optimizer"], in_step = (0, 0) if self.backend.offloads_optimizer else (self._optimizer_bytes, in_step)
        update = max(update, kept + in_step)
        # DDP and DeepSpeed keep buffers of the gradients' size. A lone process frees them after each update.
        idle = 0 if self.processes > 1 or self.backend.deepspeed else held["gradients"]
        # Without DeepSpeed, the first update makes the optimiser's state as it ends.
        first = max(first_rollout - idle, first_update) - held["optimizer"] * (not self.backend.deepspeed)
        peak = sum(held.values()) + max(first, evaluation - idle, rollout - idle, update)
        rollout, update = max(rollout, first_rollout), max(update, first_update)
        return _in_gigabytes(held | {"rollout": rollout, "evaluation": evaluation, "update": update, "peak": peak})

    @property
    def weight_bytes(self) -> float:
        """The bytes of the weights that a pass reads."""
        return _weight_bytes(self.policy, self.size)

    @property
    def _frozen_teacher(self) -> DiffusionLM | None:
        teacher = self.setup.teacher
        return teacher.model if teacher and teacher.model is not self.policy else None

    def disk_gigabytes(self) -> dict[str, float]:
        """Returns the gigabytes of a `checkpoint`, of the `final` model, and the most that the `run` holds at once."""
        config, has_adapter = self.recipe.training, isinstance(self.policy.backbone, peft.PeftModel)
        final = sum(parameter.nbytes for parameter in (self.trained if has_adapter else self.policy.parameters()))
        # DeepSpeed stores the weights again, unless they are sharded.
        copies = 2 if self.backend.deepspeed and self.stage < 3 else 1
        checkpoint = copies * final + self._optimizer_bytes * (self.processes if self.stage else 1)
        saves = ceil(config.max_steps / config.save_steps) if self.backend.args.save_strategy != "no" else 0
        keeps_best = bool(config.metric_for_best_model and saves)
        # An old checkpoint is deleted only once the new one is whole.
        kept = max(config.save_total_limit or config.max_steps, 1 + keeps_best)
        saves += keeps_best * evaluation_count(config)
        run = max(min(saves, kept + 1) * checkpoint, min(saves, kept) * checkpoint + final)
        return _in_gigabytes({"checkpoint": checkpoint, "final": final, "run": run})

    def _lasting(self) -> dict[str, float]:
        held = state_bytes(self.count - self.trained_count, self.trained_count, self.size, self.stage, self.processes)
        held["weights"] -= sum(_quantised(self.policy)) * (self.size - NF4_BYTES)
        if self.processes > 1 and not self.backend.deepspeed:
            held["gradients"] *= 2  # DDP's buckets
        if self.setup.reference and self.setup.reference.frozen:
            held["reference"] = held["weights"]
        if (teacher := self._frozen_teacher) is not None:
            held["teacher"] = _weight_bytes(teacher, teacher.dtype.itemsize) / (
                self.processes if self.stage == 3 else 1
            )
        if (worker := self.setup.worker) and worker.grader.weight_bytes:
            held["rewards"] = worker.grader.weight_bytes
        return held

    def _added_by(self, work: Callable[[], object]) -> int:
        return self.live.peak_of(work) - self._at_start

    def _in_a_pass(self) -> float:
        """Returns the weights that a pass unpacks from 4 bits, or gathers under ZeRO-3."""
        models = [self.policy] if self._frozen_teacher is None else [self.policy, self._frozen_teacher]
        count = max(sum(parameter.numel() for parameter in model.parameters()) for model in models)
        gathered = min(count, self.backend.zero.get("stage3_max_live_parameters", 1e9)) * (self.stage == 3)
        return self.size * (max(chain(*map(_quantised, models)), default=0) + gathered)

    def _sampling(self, phase: str, sampling: SamplingConfig, prompts: Sequence[list[int]], samples: int) -> float:
        if not prompts:
            return 0
        sampling, prompts = self.workload.as_one_turn(sampling, prompts, samples)
        if is_custom(sampling.order):  # it may read values, which are not there
            sampling = sampling.model_copy(update={"order": "entropy"})
        sampler = make_sampler(self.policy, sampling)
        # The widest pass is among the first two, or with a cache the one that opens the second block.
        has_cache = self.policy.spec.block_causal or sampling.cache != "exact"
        passes, marks = 2 + sampler.steps_to_next_block if has_cache else 2, []

        def count_pass() -> None:
            marks.append(self.live.operations)
            if len(marks) > passes:
                raise _EnoughPasses

        def sample() -> None:
            keys = [(0, 0, row) for row in range(len(prompts))]
            with self.backend.sampling_weights(sampling), suppress(_EnoughPasses):
                if not sampling.section.is_remote:
                    self.backend.infer(partial(sampler.sample, prompts, keys, samples))

        self.policy.eval()
        with self.policy.before_each_pass(count_pass):
            added = self._added_by(sample)
        if len(marks) > 1 and not sampling.compile:  # a CUDA graph is launched whole
            self.operations[phase] = median_low(after - before for before, after in pairwise(marks))
        gathers_all = self.stage == 3 and self.recipe.training.gather_for_rollouts
        return added + (self.count * self.size if gathers_all else self._in_a_pass())

    def _eval_losses(self) -> float:
        if not (items := self.workload.eval_items()):
            return 0
        losses = partial(self.algorithm.eval_losses, items)
        return self._added_by(lambda: self.backend.infer(losses)) + self._in_a_pass()

    def _step(self, batches: Shards) -> tuple[float, float]:
        """Returns what sampling and the update add, in the heaviest of these batches."""
        if not batches:
            return 0, 0
        prompts = self.workload.rollout_prompts(batches)
        rollout = self._sampling("rollout", self.recipe.sampling, prompts, self.workload.group_size)
        return rollout, max(map(self._update, self.workload.largest_micro_batches(batches)))

    def _update(self, micro_batch: Pass) -> float:
        """Returns what a micro-batch holds beyond the gradients."""
        items, _, is_alone = micro_batch

        def forward_and_backward() -> None:
            with self.backend.accumulating(True, self.algorithm.dropout):
                self.backend.backward(self.backend.forward(self.algorithm.loss, items).total)

        # A lone micro-batch frees its activations as it makes the gradients. A later one holds both.
        if not is_alone or self.processes > 1 or self.backend.deepspeed:
            for parameter in self.trained:
                parameter.grad = torch.zeros_like(parameter)
        before = self.live.operations
        added = self._added_by(forward_and_backward) - sum(parameter.nbytes for parameter in self.trained)
        self.operations["update"] = max(self.operations.get("update", 0), self.live.operations - before)
        self.policy.zero_grad()
        return max(0, added) + self._in_a_pass()

    def _optimizer(self) -> tuple[float, float]:
        """Returns the bytes of the optimiser's state, and those that its step adds."""
        optimizer, share = self.backend.optimizer, self.trained_count / (self.processes if self.stage else 1)
        copy = 4 * share * bool(self.stage)  # ZeRO's float32 weights, and in a step its float32 gradients
        if type(optimizer) in STEPPED:
            for parameter in self.trained:
                parameter.grad = torch.zeros_like(parameter)
            before = self.live.now
            peak, after = self.live.peak_of(optimizer.step), self.live.now
            return copy + (after - before) * share / self.trained_count, copy + peak - after
        if getattr(getattr(optimizer, "args", None), "optim_bits", 32) == 8:  # bitsandbytes'
            return copy + 2 * share, copy
        # Unless it is fused, AdamW takes the root of its second moment for all weights at once.
        return copy + 8 * share, copy + 4 * share * (not optimizer.defaults.get("fused"))
