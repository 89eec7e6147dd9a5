"""A device draws dropout from a generator of its own, which whatever runs twice must restore."""

from functools import partial

import peft
import pytest
import torch

from oracles import PROMPTS, make_model
from rl_dlm import SamplingConfig, generate
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.models.activation_checkpointing import checkpoint_activations
from rl_dlm.models.lora import add_lora
from rl_dlm.training.backends.separate_chunk import SeparateChunk


@pytest.mark.parametrize("again", ["chunks", "separate chunks", "layers"])
def test_what_runs_again_has_the_gradient_of_kept_activations(device, again):
    model, separate = make_model("bidirectional"), []
    rollouts = generate(model, PROMPTS, SamplingConfig(max_new_tokens=8))
    responses = [Response.from_rollout(model.spec, rollout) for rollout in rollouts]
    plans = plan_group(EstimatorConfig(name="full_block"), responses, (0, 0, 0))
    add_lora(model, peft.LoraConfig(r=2, lora_dropout=0.3, init_lora_weights=False))
    model.to(device).train()

    def separately(function, *arguments):
        separate.append(SeparateChunk(partial(function, *arguments), device))
        return separate[-1].states

    def gradient(**settings):
        torch.manual_seed(0)
        model.zero_grad()
        Scorer(model, 1.0, 8192 if again == "layers" else 30, dropout=True, **settings)(plans).total().sum().backward()
        for chunk in reversed(separate):
            chunk.loss().backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]).cpu()

    expected = gradient(recomputed_chunk=lambda function, *arguments: function(*arguments))
    if again == "layers":
        checkpoint_activations(model.backbone)
    found = gradient(recomputed_chunk=separately) if again == "separate chunks" else gradient()
    assert (found - expected).norm() / expected.norm() < 1e-4


def test_a_new_adapter_leaves_the_global_generators_alone(device):
    model, draws = make_model().to(device), []
    for adapts in (False, True):
        torch.manual_seed(1)
        if adapts:
            add_lora(model, peft.LoraConfig(r=2))
        draws.append(torch.cat([torch.rand(3), torch.rand(3, device=device).cpu()]))
    assert torch.equal(*draws)
