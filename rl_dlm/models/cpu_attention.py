"""Attention in bfloat16 on a CPU, as plain matrix products, which are much faster there than the fused kernel's own.

A plain product would round each score to 8 bits. So the scores are computed twice, and the second time the largest of
each query is the product's addend, which is subtracted before the rounding. Those that weigh most are then near 0, and
nearly exact. No scores are kept for the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

LEAST_QUERIES = 64  # with fewer, copying the keys takes longer than the products
SCORES_AT_ONCE, MOST_SCORES_A_ROW = 2**19, 2**21  # the gain is lost once scores leave the cache


def suits_products(query: Tensor, key: Tensor) -> bool:
    """Whether `attention_by_products` is the faster way for these [rows, heads, length, head_width] tensors."""
    if not (query.is_cpu and query.dtype == key.dtype == torch.bfloat16) or torch.compiler.is_compiling():
        return False
    return query.shape[2] >= LEAST_QUERIES and query.shape[1:3].numel() * key.shape[2] <= MOST_SCORES_A_ROW


def _parts(mask: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields a few rows at a time: the mask's, and the others' as [rows * heads, length, ...]. Queries come first."""
    rows = max(1, SCORES_AT_ONCE // (tensors[0].shape[1:3].numel() * mask.shape[3]))
    for hidden, *others in zip(*(tensor.split(rows) for tensor in (mask, *tensors)), strict=True):
        yield hidden, *(each.flatten(0, 1).contiguous() for each in others)


def _weights(query: Tensor, key: Tensor, mask: Tensor, largest: Tensor, scale: float) -> Tensor:
    """Computes the [rows * heads, queries, keys] attention weights, before they are divided by their sums."""
    addend = (mask - largest.unflatten(0, (len(mask), -1))).flatten(0, 1)
    return torch.baddbmm(addend, query, key.mT, alpha=scale, out=addend).exp_()


class _ByProducts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        output, largest = query.new_empty(query.shape), query.new_empty(*query.shape[:3], 1)
        sums = torch.empty_like(largest, dtype=torch.float32)
        for hidden, q, k, v, top, total, out in _parts(mask, query, key, value, largest, sums, output):
            scores = (q @ k.mT).unflatten(0, (len(hidden), -1)).add_(hidden).flatten(0, 1)
            top.copy_(scores.float().amax(-1, keepdim=True) * scale)
            weights = _weights(q, k, hidden, top, scale)
            torch.div(weights @ v, total.copy_(weights.float().sum(-1, keepdim=True)), out=out)
        context.scale = scale
        context.save_for_backward(mask, query, key, value, largest, sums, output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (mask, *inputs, largest, sums, output), scale = context.saved_tensors, context.scale
        results = [tensor.new_empty(tensor.shape) for tensor in inputs]
        gradient = (gradient / sums).to(gradient.dtype)
        means = (gradient.float() * output).sum(-1, keepdim=True).to(gradient.dtype)
        for hidden, q, k, v, top, given, mean, to_q, to_k, to_v in _parts(
            mask, *inputs, largest, gradient, means, *results
        ):
            weights = _weights(q, k, hidden, top, scale)
            torch.bmm(weights.mT, given, out=to_v)
            to_scores = torch.baddbmm(mean, given, v.mT, beta=-scale, alpha=scale).mul_(weights)
            torch.bmm(to_scores, k, out=to_q)
            torch.bmm(to_scores.mT, q, out=to_k)
        return *results, None, None


def attention_by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Computes attention under an additive [rows or 1, 1, queries or 1, keys] mask, or none."""
    mask = query.new_zeros(1, 1, 1, key.shape[2]) if mask is None else mask
    return _ByProducts.apply(query, key, value, mask.expand(len(query), -1, -1, -1), scale)
