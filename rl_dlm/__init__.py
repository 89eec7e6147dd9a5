"""RL post-training for masked diffusion language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_dlm.analysis.variance.estimators import compare_estimators
    from rl_dlm.episodes.generate import generate
    from rl_dlm.estimators.likelihood import estimate_log_likelihood
    from rl_dlm.methods.crocodil.autoencoder import decode_latents, encode_latents
    from rl_dlm.models.checkpoints.load import load_model
    from rl_dlm.models.diffusion_lm import DiffusionLM
    from rl_dlm.recipe.sampling import SamplingConfig
    from rl_dlm.rollout.rollout import Rollout
    from rl_dlm.trl.config import DiffusionGRPOConfig
    from rl_dlm.trl.distillation import DiffusionDistillationConfig, DiffusionDistillationTrainer
    from rl_dlm.trl.trainer import DiffusionGRPOTrainer

# Imported on first use, so that `--help` and reward workers do not pay for torch.
_MODULES = {
    "DiffusionDistillationConfig": "trl.distillation",
    "DiffusionDistillationTrainer": "trl.distillation",
    "DiffusionGRPOConfig": "trl.config",
    "DiffusionGRPOTrainer": "trl.trainer",
    "DiffusionLM": "models.diffusion_lm",
    "Rollout": "rollout.rollout",
    "SamplingConfig": "recipe.sampling",
    "compare_estimators": "analysis.variance.estimators",
    "decode_latents": "methods.crocodil.autoencoder",
    "encode_latents": "methods.crocodil.autoencoder",
    "estimate_log_likelihood": "estimators.likelihood",
    "generate": "episodes.generate",
    "load_model": "models.checkpoints.load",
}
__all__ = [
    "DiffusionDistillationConfig",
    "DiffusionDistillationTrainer",
    "DiffusionGRPOConfig",
    "DiffusionGRPOTrainer",
    "DiffusionLM",
    "Rollout",
    "SamplingConfig",
    "compare_estimators",
    "decode_latents",
    "encode_latents",
    "estimate_log_likelihood",
    "generate",
    "load_model",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rl_dlm' has no attribute {name!r}")
    return getattr(import_module(f"rl_dlm.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
