"""The self-conditioning signal: each position's mean embedding under the previous step's probabilities."""

import numpy as np
import torch
from torch import Tensor

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.transfers import upload


def mean_embeddings(model: DiffusionLM, probabilities: Tensor) -> Tensor:
    """Computes [tokens, width] mean embeddings from [tokens, vocab] probabilities."""
    embeddings = model.backbone.get_input_embeddings()
    table = embeddings.weight
    return (probabilities.to(table.dtype) @ table).to(table.dtype) * embeddings.embed_scale.to(table.dtype)


def to_host(signal: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, and float32 would double the largest part of a rollout, so that is kept as its bits."""
    return (signal.view(torch.int16) if signal.dtype == torch.bfloat16 else signal).cpu().numpy()


def to_device(signal: np.ndarray, device: torch.device) -> Tensor:
    uploaded = upload(signal, device)
    return uploaded.view(torch.bfloat16) if signal.dtype == np.int16 else uploaded
