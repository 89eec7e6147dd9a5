"""Makes DeepSpeed's settings from a recipe, and checks the recipe against them. It does not import DeepSpeed."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rl_dlm.distributed import ranks
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.files import read_json
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.training import ZERO_STAGES, TrainingConfig

_AUTOMATIC = ("gradient_clipping", "gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu")


def _preset(config: TrainingConfig, stage: int) -> dict[str, Any]:
    # The default buckets take 2 GB each, which is more than a LoRA run's whole optimiser.
    zero = {"stage": stage, "reduce_bucket_size": 2**24, "allgather_bucket_size": 2**24}
    if not config.offload_optimizer:
        return {"zero_optimization": zero}
    # torch's AdamW needs no compiler.
    return {"zero_optimization": zero | {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False}


def deepspeed_config(recipe: Recipe) -> dict[str, Any] | None:
    """Returns DeepSpeed's settings, from a preset or the user's file, if the recipe asks for it."""
    config = recipe.training
    if (name := config.deepspeed) is None:
        return None
    if find_spec("deepspeed") is None:
        raise UserError("training.deepspeed is set, but DeepSpeed is not installed. Run: pip install '.[deepspeed]'")
    settings = _preset(config, ZERO_STAGES[name]) if name in ZERO_STAGES else read_json(Path(name))
    shards_weights = settings.get("zero_optimization", {}).get("stage") == 3
    if not config.gather_for_rollouts and not shards_weights:
        raise UserError(f"training.gather_for_rollouts: false needs ZeRO stage 3, which {name} is not.")
    if shards_weights and any(sampling.compile for sampling in recipe.samplings):
        raise UserError(
            "ZeRO-3 moves the weights for every batch, so they cannot be compiled. Remove sampling.compile."
        )
    replaced = ["ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph"]
    replaced += ["optim", "optim_args", "optim_target_modules"] if "optimizer" in settings else []
    replaced += ["lr_scheduler_kwargs"] if "scheduler" in settings else []
    if ignored := [key for key in config.extra if key in replaced]:
        ranks.warn(f"These keys of training.extra have no effect under DeepSpeed: {', '.join(ignored)}.")
    return {"bf16": {"enabled": "auto"}, **dict.fromkeys(_AUTOMATIC, "auto"), **settings}
