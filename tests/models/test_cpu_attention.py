import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rl_dlm.models import cpu_attention
from rl_dlm.models.attention import additive


def output_and_gradients(function, tensors, mask, dtype):
    *inputs, given = (each.to(dtype).requires_grad_() for each in tensors)
    output = function(*inputs, None if mask is None else additive(mask, dtype), 0.17)
    return output, *torch.autograd.grad(output, inputs, given)


def fused(query, key, value, mask, scale):
    return scaled_dot_product_attention(query, key, value, mask, scale=scale)


@pytest.mark.parametrize("mask_shape", [None, (5, 1, 70, 90), (5, 1, 1, 90), (1, 1, 70, 90)])
@pytest.mark.parametrize("offset", [0, 4])
def test_products_are_about_as_exact_as_the_fused_kernel(monkeypatch, mask_shape, offset):
    """With the offset, scores are near 90, where rounding them to bfloat16 would move a weight by a quarter."""
    monkeypatch.setattr(cpu_attention, "SCORES_AT_ONCE", 2 * 3 * 70 * 90)
    generator = torch.Generator().manual_seed(0)
    query, key, value, given = (
        torch.randn(5, length, 3, 32, generator=generator).transpose(1, 2) for length in (70, 90, 90, 70)
    )
    tensors = [each.bfloat16() for each in (query + offset, key + offset, value, given)]
    mask = mask_shape and torch.rand(mask_shape, generator=generator) < 0.5
    assert cpu_attention.suits_products(*tensors[:2])
    exact = output_and_gradients(fused, tensors, mask, torch.float64)
    theirs = output_and_gradients(fused, tensors, mask, torch.bfloat16)
    ours = output_and_gradients(cpu_attention.attention_by_products, tensors, mask, torch.bfloat16)
    for expected, usual, found in zip(exact, theirs, ours, strict=True):
        assert (found - expected).norm() < 2 * (usual - expected).norm()
