"""Runs the policy's passes and updates through accelerate, in one process or under DDP."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import GradientAccumulationPlugin
from torch import Tensor, nn

from rl_dlm.distributed import ranks
from rl_dlm.estimators.scorer import recomputed
from rl_dlm.models.activation_checkpointing import checkpoint_activations
from rl_dlm.models.checkpoints.save import load_weights
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.heap import keep_heap
from rl_dlm.models.merging import lora_merged
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.training.backends.memory import explain_oom
from rl_dlm.training.backends.optimizer import LearningRates, make_optimizer, make_scheduler

T = TypeVar("T")
MaxOverRanks = Callable[[int], int] | None
OPTIMIZER, SCHEDULER = "optimizer.pt", "scheduler.pt"
# The keys of an optimiser's groups that are settings. Some optimisers keep state there too.
SETTINGS = {"lr", "initial_lr", "weight_decay", "betas", "eps", "momentum"}


class RootModule(nn.Module):
    """The module that DDP and DeepSpeed wrap. Its forward pass runs any function of the backbone's layers.

    They arm their hooks around one call of the root, but a loss calls the body and the head many times. The layers
    keep the names that they have in the backbone, under which DeepSpeed's checkpoints hold them.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        for name, layer in backbone.named_children():
            self.add_module(name, layer)
        for name, parameter in backbone.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        vars(self)["backbone"] = backbone  # assigning it would make it a submodule

    def forward(self, function: Callable[[], T]) -> T:
        return function()

    def __getattr__(self, name: str) -> Any:
        """Falls back on the backbone, since accelerate and TRL ask the root for its config and settings."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(vars(self).get("backbone"), name)


class Backend:
    """Hides precision, gradient accumulation, communication and the optimiser's state. Call it on every rank."""

    max_over_ranks: MaxOverRanks = None
    """Agrees on a number of passes between ranks, if sharded weights make them all run as many."""

    def __init__(self, policy: DiffusionLM, config: TrainingConfig, dtype: torch.dtype) -> None:
        self.policy, self.config, self.dtype = policy, config, dtype
        self.accelerator = self._make_accelerator()
        self.root: nn.Module = RootModule(policy.backbone)
        self.wrapped: Any = self.root
        self.optimizer: Any = None
        self.scheduler: Any = None
        self._made_scheduler: Any = None
        self.learning_rates: LearningRates = {}
        self._prepared = False
        self._merged_copies: dict[int, Tensor] = {}
        self._must_be_finite: list[Tensor] = []

    def _make_accelerator(self) -> Accelerator:
        defaults = {
            "find_unused_parameters": False,
            "bucket_cap_mb": 25,
            "broadcast_buffers": False,
            "static_graph": False,
        }
        ddp = {key: self.config.extra.get(f"ddp_{key}", default) for key, default in defaults.items()}
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # accelerate knows no other name for it
        return Accelerator(
            device_placement=False,
            mixed_precision="no",
            # The loss is already divided by the global batch's count, so accelerate must not divide it again.
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            kwargs_handlers=[DistributedDataParallelKwargs(**ddp)],
        )

    def prepare(self) -> None:
        """Gets ready to train. The model is wrapped and the optimiser is made on the first call only."""
        if self.policy.device.type == "cpu":
            keep_heap()
        self._checkpoint_activations()
        if not self._prepared:
            self.root = RootModule(self.policy.backbone)  # an objective may have added extra weights
            self._wrap()
            self._prepared = True
        if self.scheduler is self._made_scheduler:  # one that the user or DeepSpeed made stays
            self.scheduler = self._made_scheduler = make_scheduler(self.optimizer, self.config)
        self.wrapped.zero_grad()
        self._must_be_finite.clear()

    def _wrap(self) -> None:
        optimizer = self.optimizer or make_optimizer(self.policy.backbone, self.config, self.learning_rates)
        self.wrapped, self.optimizer = self.accelerator.prepare(self.root, optimizer)

    def _checkpoint_activations(self) -> None:
        if self.config.activation_checkpointing:
            checkpoint_activations(self.policy.backbone, self.config.checkpointing_options)

    def _autocast(self) -> torch.autocast:
        """Computes in the model's own precision, if its weights were raised to float32 for training."""
        return torch.autocast(self.policy.device.type, torch.bfloat16, enabled=self.policy.dtype != self.dtype)

    @contextmanager
    def accumulating(self, is_last: bool, dropout: bool) -> Iterator[None]:
        """Holds one micro-batch's forward and backward passes. Gradients cross ranks in the last one."""
        ranks.halt_if_preempted()
        self.policy.train()
        if not dropout:
            # It stays off through the backward pass, where checkpointed layers run again.
            self.policy.switch_dropout_off()
        self.accelerator.sync_gradients = is_last
        with explain_oom("the update"), nullcontext() if is_last else self._no_sync():
            yield

    def _no_sync(self) -> Any:
        return self.accelerator.no_sync(self.wrapped)

    def forward(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that runs the policy, for a backward pass to follow."""
        with self._autocast():
            return self.wrapped(lambda: function(*arguments))

    @torch.no_grad()
    def infer(self, function: Callable[[], T]) -> T:
        """Calls a function that runs the policy, with no gradient. Preemption can cut it short."""
        with self._autocast():
            return self._infer(function)

    def _infer(self, function: Callable[[], T]) -> T:
        return ranks.sync_errors(function)

    def recomputed_chunk(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Runs one of a scorer's chunks, which `backward` will run again."""
        return recomputed(function, *arguments)

    def backward(self, loss: Tensor) -> None:
        """Adds the gradient of this rank's term of the global loss."""
        self._must_be_finite.append(loss.detach())
        self._backward(loss * ranks.world_size())  # ranks average their gradients, and the terms must add up

    def _backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)

    def step(self, number: int, notify: Callable[[str], None]) -> dict[str, float]:
        """Makes update `number`, and returns its metrics. `notify` is told the callback events around it."""
        with explain_oom("the update"):
            norm = self.accelerator.clip_grad_norm_(self.root.parameters(), self.config.max_grad_norm or torch.inf)
            self._must_be_finite.append(norm)
            self._require_finite(number)
            notify("on_pre_optimizer_step")
            metrics = {"grad_norm": float(norm), "learning_rate": float(self.optimizer.param_groups[0]["lr"])}
            self.optimizer.step()
        notify("on_optimizer_step")
        self.scheduler.step()
        self.wrapped.zero_grad()
        return metrics

    def _require_finite(self, step: int) -> None:
        finite = torch.stack([value.float() for value in self._must_be_finite]).isfinite().all()
        self._must_be_finite.clear()
        if ranks.maximum(int(not finite)):
            raise ranks.Halt(
                f"The loss or its gradient is not finite in step {step}, so that update was not made. "
                "Look for an extreme reward in samples.jsonl, or lower training.learning_rate."
            )

    @property
    def merges_adapter(self) -> bool:
        """Whether rollouts run on a copy of the weights that has the adapter merged in."""
        is_packed = self.max_over_ranks or getattr(self.policy.backbone, "is_loaded_in_4bit", False)
        return self.config.merge_for_rollouts and not is_packed

    @contextmanager
    def sampling_weights(self, sampling: SamplingConfig) -> Iterator[MaxOverRanks]:
        """Puts the weights in their fastest form for sampling. Yields `max_over_ranks` if they stay sharded."""
        merges = self.merges_adapter and not sampling.section.is_remote  # a server is sent a layer at a time
        # A compiled step's CUDA graphs hold the copies' addresses.
        copies = self._merged_copies if sampling.compile or self._merged_copies else None
        with lora_merged(self.policy, copies) if merges else nullcontext():
            yield None

    def frozen_copy(self, load_again: Callable[[], DiffusionLM]) -> DiffusionLM:
        """Copies the policy, to be the KL term's reference. `load_again` serves where it cannot be copied."""
        reference = DiffusionLM(copy.deepcopy(self.policy.backbone), self.policy.tokenizer, self.policy.spec)
        reference.set_extra_weights(self.policy.extra_weights)
        return self.frozen(reference)

    def frozen(self, model: DiffusionLM) -> DiffusionLM:
        """Prepares a model that is only ever run forward."""
        return model.requires_grad_(False).eval()

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the backbone's tensors. On rank 0, those that are trained are whole."""
        return self.policy.backbone.state_dict()

    def save(self, checkpoint: Path) -> None:
        """Stores the optimiser and the schedule."""
        if ranks.rank() == 0:
            torch.save(self.optimizer.state_dict(), checkpoint / OPTIMIZER)
            torch.save(self.scheduler.state_dict(), checkpoint / SCHEDULER)

    @property
    def schedule(self) -> Any:
        """The scheduler itself, which accelerate may have wrapped."""
        return getattr(self.scheduler, "scheduler", self.scheduler)

    @contextmanager
    def keeping_settings(self, step: int) -> Iterator[None]:
        """Holds a `load` of another run's state at this step, which would bring that run's rates and settings too."""
        schedule = self.schedule
        with warnings.catch_warnings(action="ignore"):  # torch warns of a schedule that moves with no update
            for _ in range(step):
                schedule.step()
        state = copy.deepcopy(schedule.state_dict())
        groups = [{key: group[key] for key in SETTINGS & group.keys()} for group in self.optimizer.param_groups]
        yield
        schedule.load_state_dict(state)
        for group, settings in zip(self.optimizer.param_groups, groups, strict=True):
            group.update(settings)

    def load(self, checkpoint: Path, processes: int) -> None:
        """Restores the weights, the optimiser and the schedule, which that many processes saved."""
        load_weights(self.policy, checkpoint)
        self.optimizer.load_state_dict(torch.load(checkpoint / OPTIMIZER, map_location="cpu", weights_only=True))
        self.scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER, weights_only=True))
