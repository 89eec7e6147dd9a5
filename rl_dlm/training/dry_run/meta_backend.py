"""The backend of a dry run, whose policy is on the meta device. It joins no process group and imports no DeepSpeed."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import TrainingArguments

from rl_dlm.distributed import ranks
from rl_dlm.errors import UserError
from rl_dlm.estimators.chunking import count_positions
from rl_dlm.models.config import ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.training.backends.arguments import check_arguments
from rl_dlm.training.backends.base import Backend
from rl_dlm.training.backends.optimizer import make_optimizer
from rl_dlm.training.backends.separate_chunk import separates_chunks
from rl_dlm.training.dry_run.meta_device import GpuKernels
from rl_dlm.training.dry_run.weightless import Weightless
from rl_dlm.training.runtime import Runtime


class MetaBackend(Backend):
    """Runs passes in the precision and the order of the recipe's own backend. Call them in `kernels.supplied()`."""

    def __init__(
        self, policy: DiffusionLM, config: TrainingConfig, dtype: torch.dtype, args: TrainingArguments
    ) -> None:
        super().__init__(policy, config, dtype)
        self.args = args
        self.kernels = GpuKernels(dtype if policy.dtype != dtype else None)
        self.deepspeed = getattr(args, "hf_deepspeed_config", None)
        self.zero: dict[str, Any] = self.deepspeed.config.get("zero_optimization", {}) if self.deepspeed else {}
        self.zero_stage = self.zero.get("stage", 0)
        self.offloads_optimizer = self.zero.get("offload_optimizer", {}).get("device", "none") != "none"
        self._chunks: Counter[int] = Counter()
        if self.zero_stage == 3:
            self.max_over_ranks = ranks.maximum

    def _make_accelerator(self) -> Any:
        return SimpleNamespace(sync_gradients=True)

    def _wrap(self) -> None:
        if self.deepspeed:
            try:
                self.deepspeed.trainer_config_finalize(self.args, self.policy.backbone, self.args.max_steps)
            except ValueError as error:
                raise UserError(f"training.deepspeed: {error}") from error
            self.policy.to(self.dtype)  # DeepSpeed keeps the float32 copies in its optimiser
        self.optimizer = make_optimizer(self.policy.backbone, self.config, self.learning_rates)

    def _autocast(self) -> Any:
        return self.kernels.keeping_weights()

    def _no_sync(self) -> Any:
        return nullcontext()

    def recomputed_chunk(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Runs two chunks of each size, and of further ones only what they add to the peak, which is the embedding."""
        _, plans = arguments
        self._chunks[positions := count_positions(plans)] += 1
        if self._chunks[positions] > 2:
            ids = torch.empty(positions, dtype=torch.long, device="meta")
            scored = ids.new_empty(sum(len(view.scored) for plan in plans for view in plan.views))
            states = self.policy.embed(ids).index_select(0, scored)
        else:
            states = super().recomputed_chunk(function, *arguments)
        separate = self.deepspeed and separates_chunks(self.policy.backbone, sharded=self.zero_stage == 3)
        return states.detach() if separate else states

    def _backward(self, loss: Tensor) -> None:
        self._chunks.clear()
        # Given a tensor, torch would switch `kernels` off for the passes that run again.
        torch.autograd.backward(torch.autograd.graph.get_gradient_edge(loss))


@dataclass
class MetaRuntime(Runtime):
    """Puts the policy on the meta device, as if in one of several processes."""

    settings: Weightless
    processes: int = 1

    def placement(self) -> tuple[torch.device, torch.dtype]:
        return torch.device("meta"), self.settings.planned_dtype

    def load(self) -> DiffusionLM:
        return self.settings.load()

    def _load_teacher(self, settings: ModelConfig) -> DiffusionLM:
        teacher = Weightless(**settings.model_dump(), shapes_suffice=self.settings.shapes_suffice)
        model = teacher.load(as_teacher=True)
        self.settings.not_checked.extend(f"Of the teacher: {note}" for note in teacher.not_checked)
        if teacher.shapes_suffice:  # one of the two tokenizers may be a stand-in
            self.settings.not_checked.append("The teacher's vocabulary, which needs both tokenizers.")
            model.tokenizer = None
        return model

    def arguments(self, recipe: Recipe, evaluates: bool) -> TrainingArguments:
        return check_arguments(recipe, evaluates, self.dtype, self.processes)

    def backend(self, policy: DiffusionLM, config: TrainingConfig, args: TrainingArguments) -> Backend:
        return MetaBackend(policy, config, self.dtype, args)
