"""Each family, loaded from its published layout, gives on the device what it gives on the CPU."""

import numpy as np
import peft
import pytest
import torch

from layouts import FAMILIES, write_checkpoint, write_diffusion_gemma
from rl_dlm import SamplingConfig, generate, load_model
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer, make_scorer
from rl_dlm.models.lora import add_lora
from rl_dlm.models.merging import lora_merged
from rl_dlm.rollout.sampler import make_sampler

PROMPTS = ["What is 3 + 4?", "Name a colour, and then another."]
SAMPLING = {"max_new_tokens": 8, "steps_per_block": 2, "stop_at_eos": False}


@pytest.fixture(scope="module", params=[*FAMILIES, "nemotron_diffusion"])
def load(request, tmp_path_factory):
    folder = write_checkpoint(request.param, tmp_path_factory.mktemp(request.param))
    settings = {"block_size": 4, "attention": "block_causal" if request.param == "a2d_qwen3" else None}
    return lambda device, dtype="float32": load_model(folder, device=device, dtype=dtype, **settings)


@pytest.fixture(scope="module")
def models(load, device):
    on_device = load(device)
    assert {tensor.device for tensor in (*on_device.parameters(), *on_device.buffers())} == {device}
    return load("cpu"), on_device


@pytest.mark.parametrize("draws", [{"temperature": 0}, {"temperature": 0.9, "order": "random", "top_p": 0.9}], ids=str)
def test_rollouts(models, draws):
    for cache in ["exact"] if models[0].spec.block_causal else ["exact", "prefix", "dual"]:
        sampling = SamplingConfig(**SAMPLING, **draws, cache=cache)
        expected, found = (generate(model, PROMPTS, sampling, samples=2, seed=1) for model in models)
        assert [each.response_ids for each in found] == [each.response_ids for each in expected]
        for one, other in zip(found, expected, strict=True):
            np.testing.assert_allclose(one.log_probs, other.log_probs, atol=1e-3)


def scores_and_gradient(model, rollouts):
    plans = plan_group(EstimatorConfig(), [Response.from_rollout(model.spec, each) for each in rollouts], (0, 0, 0))
    log_probs = Scorer(model)(plans).log_probs
    gradients = torch.autograd.grad(log_probs.sum(), list(model.parameters()), materialize_grads=True)
    return log_probs.detach().cpu(), torch.cat([each.flatten().float().cpu() for each in gradients])


def test_scores_and_gradients(load, models, device):
    rollouts = generate(models[0], PROMPTS[1:], SamplingConfig(**SAMPLING), samples=4, seed=0)
    scores, gradient = scores_and_gradient(models[0], rollouts)

    exact_scores, exact_gradient = scores_and_gradient(models[1], rollouts)
    torch.testing.assert_close(exact_scores, scores, atol=1e-3, rtol=0)
    assert (exact_gradient - gradient).norm() < 1e-3 * gradient.norm()

    # bfloat16 takes other attention kernels. Its rounding can also send a token to another expert.
    rough_scores, rough_gradient = scores_and_gradient(load(device, "bfloat16"), rollouts)
    assert (rough_scores - scores).abs().mean() < 0.1
    assert torch.cosine_similarity(rough_gradient, gradient, dim=0) > 0.95


def test_diffusion_gemma_samples_and_replays_its_steps(device, tmp_path):
    write_diffusion_gemma(tmp_path)
    config, found = SamplingConfig(max_new_tokens=8, uniform={"max_denoising_steps": 3}), []
    for place, dtype, gap in (("cpu", "float32", 1e-4), (device, "float32", 1e-3), (device, "bfloat16", 0.2)):
        model = load_model(tmp_path, device=place, dtype=dtype)
        rollouts = make_sampler(model, config, grouped=True).sample([[5], list(range(9))], [(0, 0, 0), (0, 0, 1)], 2)
        responses = [Response.from_rollout(model.spec, each) for each in rollouts]
        scores = make_scorer(model, config)(plan_group(EstimatorConfig(name="trajectory"), responses, (0, 0, 0)))
        scores.total().sum().backward()
        recorded = np.concatenate([each.drawn_log_probs[each.accepted] for each in rollouts])
        assert np.abs(scores.log_probs.detach().cpu().numpy() - recorded).mean() < gap
        found.append([each.response_ids for each in rollouts])
    assert found[0] == found[1]


def test_a_bfloat16_adapter_scores_what_its_merged_weights_sampled(load, device):
    model, generator = load(device, "bfloat16"), torch.Generator().manual_seed(0)
    add_lora(model, peft.LoraConfig(r=4, lora_alpha=8))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    with lora_merged(model):
        rollouts = generate(model, PROMPTS[1:], SamplingConfig(**SAMPLING), samples=4)
    responses = [Response.from_rollout(model.spec, each) for each in rollouts]
    plans = plan_group(EstimatorConfig(name="trajectory"), responses, (0, 0, 0))

    def gap():
        scores = Scorer(model)(plans)
        replayed = scores.sum_by_position(scores.log_probs).detach().cpu().numpy()
        return np.abs(replayed - [each.log_probs for each in rollouts]).mean()

    with model.backbone.disable_adapter():
        without = gap()
    assert gap() < min(0.1, without / 2)
