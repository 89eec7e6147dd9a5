"""Hashes tensors in memory, to tell one set of weights from another."""

import hashlib
from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor

_SAMPLED_VALUES = 64


def tensors_digest(tensors: Iterable[Tensor]) -> str:
    """Hashes every value of the tensors, at the precision of bfloat16, so that a cast does not count as a change."""
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        values = tensor.detach().bfloat16() if tensor.is_floating_point() else tensor.detach()
        digest.update(values.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Hashes the first values of each tensor. Adapters saved without a digest know their base by this."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().flatten()[:_SAMPLED_VALUES].float().cpu().numpy().tobytes())
    return digest.hexdigest()
