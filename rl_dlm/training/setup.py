"""What both trainers do first: check the rows, load the model, make it trainable, and choose the backend."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import peft
import torch
from transformers import TrainerState, TrainingArguments, enable_full_determinism, set_seed

from rl_dlm.analysis.config import EvalConfig
from rl_dlm.episodes import Example, Row, encode_rows
from rl_dlm.errors import UserError
from rl_dlm.estimators.planning import check_estimator
from rl_dlm.models.checkpoints.load import choose_device, choose_dtype, load_model
from rl_dlm.models.checkpoints.weightless import Weightless
from rl_dlm.models.config import LoraSettings, ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.lora import add_lora, lora_config
from rl_dlm.rewards.grader import Grader
from rl_dlm.samplers import make_sampler
from rl_dlm.training import ranks
from rl_dlm.training.arguments import check_arguments, training_arguments
from rl_dlm.training.backend import Backend
from rl_dlm.training.collector import Collector
from rl_dlm.training.config import TrainerConfig, TrainingConfig
from rl_dlm.training.dry_run.meta_backend import MetaBackend
from rl_dlm.training.evaluator import NO_VERDICTS, Evaluator
from rl_dlm.training.flops import FlopCounter
from rl_dlm.training.objective import Objective
from rl_dlm.training.process_group import own_device
from rl_dlm.training.provenance import provenance
from rl_dlm.training.reference import Reference
from rl_dlm.training.usage import UsageMeter
from rl_dlm.training.worker import RolloutWorker

ModelSource = DiffusionLM | ModelConfig | str | Path
Lora: TypeAlias = peft.LoraConfig | LoraSettings | None


@dataclass(frozen=True)
class Setup:
    backend: Backend
    state: TrainerState
    worker: RolloutWorker | None
    """None if there are no rewards."""
    train_examples: list[Example]
    eval_sets: dict[str, list[Example]]
    meter: UsageMeter
    inputs: dict[str, Any]
    """What the run folder records of the rows, the user's files and the packages."""


class Parts(NamedTuple):
    """What a trainer is made of. A dry run makes the same parts, around a model on the meta device."""

    setup: Setup
    collector: Collector
    objective: Objective
    evaluator: Evaluator


def _settings(model: ModelSource) -> DiffusionLM | ModelConfig:
    return ModelConfig(name=str(model)) if isinstance(model, str | Path) else model


def placement(model: DiffusionLM | ModelConfig) -> tuple[torch.device, torch.dtype]:
    """Returns the device and dtype that a model has, or will be loaded with."""
    if isinstance(model, DiffusionLM):
        return own_device(model.device), model.dtype
    if isinstance(model, Weightless):
        return torch.device("meta"), model.planned_dtype
    device = choose_device(own_device(choose_device(model.device)))
    return device, choose_dtype(model.dtype, device)


def _load(settings: ModelConfig) -> DiffusionLM:
    if isinstance(settings, Weightless):
        return settings.load()
    return load_model(**settings.model_dump(exclude={"device"}), device=placement(settings)[0])


def make_reference(backend: Backend, model: ModelSource, lora: Lora) -> Reference:
    """Keeps the policy as it is now. Under LoRA that needs no copy."""
    source = _settings(model)

    def load_again() -> DiffusionLM:
        return copy.deepcopy(source) if isinstance(source, DiffusionLM) else _load(source)

    return Reference(None if lora else backend.frozen_copy(load_again))


def _make_trainable(model: DiffusionLM, lora: Lora, config: TrainingConfig) -> None:
    if lora is not None:
        add_lora(model, lora_config(model, lora) if isinstance(lora, LoraSettings) else lora, config.seed)
    elif isinstance(model.backbone, peft.PeftModel):
        raise UserError("This model has a live adapter. Load the adapter's folder, and pass a peft_config.")
    elif getattr(model.backbone, "is_loaded_in_4bit", False):
        raise UserError("A 4-bit model can only be trained through LoRA. Add a `lora` section.")
    elif config.deepspeed is None:
        # A step of 1e-6 is below bfloat16's resolution. DeepSpeed keeps float32 copies itself.
        model.backbone.float()


def _backend_class(args: TrainingArguments, device: torch.device) -> type[Backend]:
    if device.type == "meta":
        return MetaBackend
    if args.deepspeed_plugin is None:
        return Backend
    from rl_dlm.training.deepspeed_backend import DeepSpeedBackend, Zero3Backend

    return Zero3Backend if args.deepspeed_plugin.zero_stage == 3 else DeepSpeedBackend


def require_verdicts(grader: Grader | None, config: EvalConfig) -> None:
    if config.stop_at_accuracy and not (grader and grader.gives_verdicts):
        raise UserError(NO_VERDICTS)


def set_up(
    model: ModelSource,
    grader: Grader | None,
    config: TrainerConfig,
    train_rows: Sequence[Row],
    eval_sets: Mapping[str, Sequence[Row]],
    lora: Lora,
    tokenizer: Any = None,
    trains_backbone: bool = True,
    dropout: bool = True,
    compute_dtype: torch.dtype | None = None,
) -> Setup:
    """Refuses what it can before the model is loaded, and the rest before it is changed.

    `dropout` says whether the objective has it on. `compute_dtype` is by default the model's own.
    """
    eval_rows = [row for rows in eval_sets.values() for row in rows]
    if not train_rows:
        raise UserError("There are no training rows. Set data.train or data.task.")
    if not eval_rows and (config.eval_steps or config.eval.stop_at_accuracy):
        raise UserError("training.eval_steps and eval.stop_at_accuracy need held-out rows. Set data.eval.")
    if not eval_rows and config.load_best_model_at_end:
        raise UserError("training.load_best_model_at_end needs held-out rows. Set data.eval.")
    if config.metric_for_best_model and not (eval_rows and config.eval_steps):
        ranks.warn("metric_for_best_model has no steps to choose from. Give held-out rows, and set eval_steps.")
    if config.greater_is_better is not None and not config.metric_for_best_model:
        ranks.warn("greater_is_better has no effect without a metric_for_best_model.")
    if re.fullmatch("(eval[/_])?accuracy", config.metric_for_best_model or "") and not (
        grader and grader.gives_verdicts
    ):
        raise UserError(NO_VERDICTS.replace("eval.stop_at_accuracy", "training.metric_for_best_model=accuracy"))
    require_verdicts(grader, config.eval)
    if eval_rows and grader:
        grader.check(eval_rows)

    source = _settings(model)
    device, dtype = placement(source)
    dtype = compute_dtype or dtype
    if grader:
        grader.load(device, dtype)  # once there are arguments for ZeRO-3, transformers shards whatever it loads
    if isinstance(source, Weightless):
        args = check_arguments(config, bool(eval_rows), dtype, source.processes)
    else:
        args = training_arguments(config, device, dtype, evaluates=bool(eval_rows))
    policy = source if isinstance(source, DiffusionLM) else _load(source)
    if policy.device != device and device.type == "cuda":
        policy.to(device)  # a program loaded it on another rank's GPU
    policy.tokenizer = tokenizer or policy.tokenizer
    check_estimator(config.estimator, policy.spec)
    train = encode_rows(train_rows, policy.tokenizer, config)
    encoded = {name: encode_rows(rows, policy.tokenizer, config) for name, rows in eval_sets.items()}
    held_out = [example for examples in encoded.values() for example in examples]
    for sampling, examples in ((config.sampling, train), (config.eval.sampling_over(config.sampling), held_out)):
        sampler = make_sampler(policy, sampling)
        for length in {len(example.prompt_ids) for example in examples}:
            sampler.canvas_end(length)  # refuses a canvas that the model has no positions for
    if trains_backbone:
        _make_trainable(policy, lora, config)
    if not dropout and lora and (lora.dropout if isinstance(lora, LoraSettings) else lora.lora_dropout):
        ranks.warn("LoRA dropout stays off: the policy would differ from its old or reference self at equal weights.")

    # Once, before any step: dropout and users' rewards draw from the global generators.
    (enable_full_determinism if args.full_determinism else set_seed)(config.seed)
    backend = _backend_class(args, device)(policy, args, config, dtype)
    is_first = ranks.rank() == 0  # a lone process on cuda:N has the local rank N
    state = TrainerState(is_world_process_zero=is_first, is_local_process_zero=is_first or not args.local_process_index)
    unmerged = backend.max_over_ranks or getattr(policy.backbone, "is_loaded_in_4bit", False)
    meter = UsageMeter(FlopCounter(policy, config, merges=config.merge_for_rollouts and not unmerged), trains_backbone)
    worker = RolloutWorker(backend, grader, state, meter) if grader else None
    inputs = provenance(train_rows, eval_rows, [*(grader.choices if grader else ()), *config.choices])
    return Setup(backend, state, worker, train, encoded, meter, inputs)
