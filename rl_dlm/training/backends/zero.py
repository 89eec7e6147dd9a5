"""The backend for DeepSpeed: ZeRO stages 1 to 3, and offload. It is imported only when a recipe asks for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import deepspeed
import peft
import torch
from accelerate import Accelerator
from accelerate.utils import DeepSpeedSchedulerWrapper, DummyOptim, DummyScheduler, patch_environment
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from torch import Tensor
from transformers import TrainingArguments
from transformers.integrations.deepspeed import deepspeed_load_checkpoint, propagate_args_to_deepspeed

from rl_dlm.distributed import ranks
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.save import load_weights
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.training.backends.base import SCHEDULER, Backend, MaxOverRanks, T
from rl_dlm.training.backends.memory import explain_oom
from rl_dlm.training.backends.optimizer import make_optimizer, make_scheduler
from rl_dlm.training.backends.resharding import load_resharded
from rl_dlm.training.backends.separate_chunk import SeparateChunk, separates_chunks


@contextmanager
def loading_no_code() -> Iterator[None]:
    """Lets `torch.load` read only tensors and DeepSpeed's few records, although DeepSpeed asks it to run any pickle."""
    forced = patch_environment(torch_force_weights_only_load="1", torch_force_no_weights_only_load="0")
    with forced, torch.serialization.safe_globals([ZeroStageEnum, LossScaler, DynamicLossScaler, fragment_address]):
        try:
            yield
        except UnpicklingError as error:  # torch's own message advises running it
            raise UserError(
                "DeepSpeed's files in this checkpoint are damaged, or hold code, which is never run. Remove the "
                "checkpoint to resume from the one before, or name it as `model` in a new run."
            ) from error


class DeepSpeedBackend(Backend):
    """ZeRO-1 and ZeRO-2, under which every rank holds the whole weights."""

    _holds_gradients = False

    def __init__(
        self, policy: DiffusionLM, config: TrainingConfig, dtype: torch.dtype, args: TrainingArguments
    ) -> None:
        self.args = args  # transformers fills in DeepSpeed's `auto` values from these
        super().__init__(policy, config, dtype)

    def _make_accelerator(self) -> Accelerator:
        deepspeed.utils.logger.setLevel(self.args.get_process_log_level())
        accelerator = Accelerator(
            mixed_precision=self.args.mixed_precision,
            gradient_accumulation_steps=self.config.gradient_accumulation_steps,
            deepspeed_plugin=self.args.deepspeed_plugin,
        )
        propagate_args_to_deepspeed(accelerator, self.args)
        return accelerator

    def prepare(self) -> None:
        if self._holds_gradients:
            raise UserError("DeepSpeed still holds the gradient of the step that failed. Resume with a new trainer.")
        self._chunks: list[SeparateChunk] = []
        super().prepare()

    def _wrap(self) -> None:
        """A JSON file may name its own optimiser or schedule, which DeepSpeed then builds from a placeholder."""
        backbone, settings = self.policy.backbone, self.args.deepspeed_plugin.hf_ds_config
        try:
            settings.trainer_config_finalize(self.args, backbone, self.config.max_steps)
        except ValueError as error:
            raise UserError(f"training.deepspeed: {error}") from error
        trained = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
        for parameter in trained:
            # ZeRO scatters and frees each gradient before the backward call returns, so it is seen as it is made.
            parameter.register_hook(self._watch)
        if "optimizer" in settings.config:
            optimizer = DummyOptim(trained)
        else:
            optimizer = self.optimizer or make_optimizer(backbone, self.config, self.learning_rates)
        if settings.config.keys() & {"optimizer", "scheduler"}:
            ours = None if "scheduler" in settings.config else partial(make_scheduler, config=self.config)
            scheduler = DummyScheduler(optimizer, lr_scheduler_callable=ours)
            self.wrapped, self.optimizer, self.scheduler = self.accelerator.prepare(self.root, optimizer, scheduler)
        else:
            self.wrapped, self.optimizer = self.accelerator.prepare(self.root, optimizer)

    @property
    def _engine_has_schedule(self) -> bool:
        return isinstance(self.scheduler, DeepSpeedSchedulerWrapper)

    @property
    def _has_lora(self) -> bool:
        return isinstance(self.policy.backbone, peft.PeftModel)

    def _watch(self, gradient: Tensor) -> None:
        self._must_be_finite.append(torch.linalg.vector_norm(gradient, dtype=torch.float32))

    def _no_sync(self) -> Any:
        return nullcontext()  # the engine decides when to communicate

    def recomputed_chunk(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if not (self._separates_chunks and torch.is_grad_enabled()):
            return super().recomputed_chunk(function, *arguments)
        self._chunks.append(SeparateChunk(partial(function, *arguments), self.policy.device))
        return self._chunks[-1].states

    @property
    def _separates_chunks(self) -> bool:
        return separates_chunks(self.policy.backbone, sharded=self.max_over_ranks is not None)

    def _backward(self, loss: Tensor) -> None:
        self._holds_gradients = True
        left = ranks.maximum(len(self._chunks)) if self._separates_chunks else 0
        while True:
            # accelerate's backward would also step, before the gradient could be checked.
            self.wrapped.set_gradient_accumulation_boundary(self.accelerator.sync_gradients and not left)
            self.wrapped.backward(loss, scale_wrt_gas=False)
            if not left:
                return
            loss, left = self.forward(self._next_chunk_loss), left - 1

    def _next_chunk_loss(self) -> Tensor:
        """Returns a number whose gradient is the loss's through one chunk, or zero if this rank has none left."""
        return self._chunks.pop().loss() if self._chunks else self.policy.idle_states()[:0].sum()

    def step(self, number: int, notify: Callable[[str], None]) -> dict[str, float]:
        self._require_finite(number)
        notify("on_pre_optimizer_step")
        learning_rate = float(self.optimizer.param_groups[0]["lr"])
        with explain_oom("the update"):
            self.wrapped.step()  # clips, updates, and zeroes the gradients
        self._holds_gradients = False
        self.optimizer.step()  # does nothing, but tells torch's schedule that the update was made
        notify("on_optimizer_step")
        self.scheduler.step()
        norm = self.wrapped.get_global_grad_norm()  # None without ZeRO, in float32
        return ({} if norm is None else {"grad_norm": float(norm)}) | {"learning_rate": learning_rate}

    def save(self, checkpoint: Path) -> None:
        self.wrapped.save_checkpoint(checkpoint, exclude_frozen_parameters=self._has_lora)
        if ranks.rank() == 0 and not self._engine_has_schedule:
            torch.save(self.scheduler.state_dict(), checkpoint / SCHEDULER)

    @contextmanager
    def keeping_settings(self, step: int) -> Iterator[None]:
        with super().keeping_settings(step):
            yield
        if hasattr(self.wrapped.optimizer, "clip_grad"):  # ZeRO-1 and ZeRO-2 store it
            self.wrapped.optimizer.clip_grad = self.wrapped.gradient_clipping()

    def load(self, checkpoint: Path, processes: int) -> None:
        with loading_no_code():
            self._load_engine(checkpoint, processes)
        if not self._engine_has_schedule:
            self.scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER, weights_only=True))

    def _load_engine(self, checkpoint: Path, processes: int) -> None:
        if processes == ranks.world_size() or not self.args.deepspeed_plugin.zero_stage:
            deepspeed_load_checkpoint(self.wrapped, str(checkpoint), load_module_strict=not self._has_lora)
        else:
            load_weights(self.policy, checkpoint)
            try:
                load_resharded(self.wrapped, checkpoint, processes)
            except UserError as reason:
                raise UserError(f"{checkpoint} resumes only on {processes} processes, since {reason}.") from None


class Zero3Backend(DeepSpeedBackend):
    """ZeRO-3, which also shards the weights. Every pass gathers them, so all ranks must run the same passes."""

    max_over_ranks = staticmethod(ranks.maximum)
    _is_gathered = False

    def _infer(self, function: Callable[[], T]) -> T:
        if self._is_gathered:
            return super()._infer(function)
        ranks.halt_if_preempted()  # while the passes communicate, no rank can stop by itself
        results: list[T] = []
        self.root(lambda: results.append(function()))  # ZeRO-3 hooks the root, and warns of an output that is no tensor
        return results[0]

    @staticmethod
    def _max_unless_preempted(number: int) -> int:
        ranks.halt_if_preempted()
        return ranks.maximum(number)

    @contextmanager
    def sampling_weights(self, sampling: SamplingConfig) -> Iterator[MaxOverRanks]:
        if not self.config.gather_for_rollouts:
            yield self._max_unless_preempted
            return
        from trl.models import unwrap_model_for_generation

        with unwrap_model_for_generation(self.wrapped, self.accelerator):
            self._is_gathered = True
            try:
                yield None
            finally:
                self._is_gathered = False
        if self.config.checkpointing_options:
            self._checkpoint_activations()  # TRL switches it back on with the default options

    def frozen_copy(self, load_again: Callable[[], DiffusionLM]) -> DiffusionLM:
        return self.frozen(load_again())  # a model that was sharded as it loaded cannot be copied

    def frozen(self, model: DiffusionLM) -> DiffusionLM:
        from trl.models import prepare_deepspeed

        prepare_deepspeed(model.backbone.requires_grad_(False), self.accelerator)
        return model.eval()

    def state_dict(self) -> dict[str, Tensor]:
        tensors, copies = super().state_dict(), {}
        for name, parameter in self.policy.backbone.named_parameters(remove_duplicate=False):
            if parameter.requires_grad and parameter not in copies:
                # One at a time, so that no device ever holds the whole model.
                with deepspeed.zero.GatheredParameters([parameter]):
                    copies[parameter] = parameter.detach().to("cpu", copy=True) if ranks.rank() == 0 else parameter
            tensors[name] = copies.get(parameter, tensors[name])
        return tensors
