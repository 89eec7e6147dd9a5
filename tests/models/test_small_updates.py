"""An update far below bfloat16's resolution must reach the logits, merged or not."""

import copy

import numpy as np
import peft
import pytest
import torch

from layouts import write_checkpoint
from oracles import make_model
from rl_dlm import load_model
from rl_dlm.models.checkpoints.for_vllm import write_merged_weights
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.models.lora import add_lora
from rl_dlm.models.merging import base_weight, lora_layers, lora_merged, round_stochastically
from runs import weights


def adapted(model, size, **settings):
    add_lora(model, peft.LoraConfig(r=8, **settings))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, size, generator=generator)
    return model


def gradient(value, module):
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(value, trained)])


def slope(change, wanted):
    return float((change.float() * wanted).sum() / wanted.square().sum())


@pytest.mark.parametrize("fraction", [0.0, 0.02, 0.5, 0.9])
@pytest.mark.parametrize("sign", [1, -1])
def test_stochastic_rounding_picks_a_neighbour_with_the_right_probability(fraction, sign):
    step = 2.0**-7  # of bfloat16, between 1 and 2
    rounded = torch.stack(
        [round_stochastically(torch.full((3, 50, 70), sign * (1 + fraction * step)), n) for n in range(40)]
    )
    assert set(rounded.abs().unique().tolist()) <= {1, 1 + step}
    assert (rounded.abs() > 1).double().mean() == pytest.approx(fraction, abs=0.003)
    assert torch.equal(rounded[0], rounded[1]) == (fraction == 0)


@pytest.mark.parametrize("family", ["llada", "dream", "llada2"])
@torch.no_grad()
def test_merging_keeps_an_update_that_rounding_to_the_nearest_loses(family, tmp_path):
    model = adapted(load_model(write_checkpoint(family, tmp_path), dtype="bfloat16"), 1e-4)
    layers = lora_layers(model.backbone)
    base = torch.cat([base_weight(layer).flatten() for layer in layers]).float()
    update = torch.cat([layer.get_delta_weight("default").flatten() for layer in layers]).float()
    with lora_merged(model):
        merged = torch.cat([base_weight(layer).flatten() for layer in layers])
    assert slope(merged - base, update) == pytest.approx(1, abs=0.1)
    assert slope((base + update).bfloat16() - base, update) < 0.5


def test_a_run_vllm_and_a_loaded_adapter_have_the_same_merged_weights(tmp_path):
    save_model(make_model(), tmp_path / "base")
    model = adapted(load_model(tmp_path / "base", dtype="bfloat16"), 1e-4)
    save_model(model, tmp_path / "adapter")
    (tmp_path / "sent").mkdir()
    write_merged_weights(model, tmp_path / "sent")
    loaded = load_model(tmp_path / "adapter", dtype="bfloat16")
    torch.testing.assert_close(weights(tmp_path / "sent"), loaded.backbone.state_dict(), atol=0, rtol=0)
    with lora_merged(model):
        in_run = copy.deepcopy(model.backbone).unload().state_dict()
    torch.testing.assert_close(in_run, loaded.backbone.state_dict(), atol=0, rtol=0)


def test_given_copies_are_written_in_place():
    model, copies, addresses = adapted(make_model().bfloat16(), 0.1), {}, []
    layer = lora_layers(model.backbone)[0]
    for _ in range(2):
        layer.lora_B["default"].weight.data *= 2
        with lora_merged(model, copies):
            addresses.append(base_weight(layer).data_ptr())
            merged = base_weight(layer).detach().float()
        expected = base_weight(layer) + layer.get_delta_weight("default")
        torch.testing.assert_close(merged, expected.detach(), rtol=2**-7, atol=0)
    assert addresses[0] == addresses[1]


@pytest.mark.parametrize(("in_4bit", "saved"), [(False, False), (True, False), (True, True)])
@torch.no_grad()
def test_an_unmerged_adapter_keeps_an_update_that_pefts_own_sum_loses(tmp_path, in_4bit, saved):
    """Dream's projections have biases."""
    folder = write_checkpoint("dream", tmp_path / "base")
    model = adapted(load_model(folder, dtype="bfloat16", load_in_4bit=in_4bit), 1e-4)
    layer = model.backbone.get_base_model().model.layers[0].self_attn.q_proj
    inputs = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 2000, 64))).bfloat16()
    wanted = inputs.float() @ (layer.lora_B["default"].weight @ layer.lora_A["default"].weight).T
    before = layer.base_layer(inputs).float()
    assert slope(type(layer).forward(layer, inputs) - before, wanted) < 0.5
    if saved:
        save_model(model, tmp_path / "adapter")
        layer = load_model(tmp_path / "adapter", dtype="bfloat16").backbone.model.layers[0].self_attn.q_proj
    assert slope(layer(inputs) - before, wanted) == pytest.approx(1, abs=0.05)


def test_a_broken_weight_stays_broken():
    cuda_nan = torch.full((4, 4), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    assert not round_stochastically(cuda_nan, 0).isfinite().any()


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {"use_dora": True}), ("llama", {"lora_bias": True}), ("gpt2", {})]
)
@pytest.mark.filterwarnings("ignore::Warning:peft")
def test_other_layers_keep_a_small_update_and_have_pefts_gradient(stock_folder, kind, options):
    model = load_model(stock_folder(kind)[0], attention="bidirectional", dtype="bfloat16")
    layer = lora_layers(adapted(model, 0, **options).backbone)[0]
    inputs = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 2000, 64))).bfloat16()
    before = layer(inputs).detach().float()
    assert (before != layer.base_layer(inputs)).float().mean() < 0.01  # a new adapter changes nothing
    generator = torch.Generator().manual_seed(0)
    for parameter in layer.lora_B.parameters():
        parameter.data.normal_(0, 1e-4, generator=generator)
    plain = peft.get_peft_model(
        load_model(stock_folder(kind, "again")[0], attention="bidirectional", dtype="bfloat16").backbone.float(),
        model.backbone.active_peft_config,
    )
    plain.load_state_dict(model.backbone.state_dict())
    exact = lora_layers(plain)[0]
    wanted = (exact(inputs.float()) - exact.base_layer(inputs.float())).detach()
    assert slope(layer(inputs).detach() - before, wanted) == pytest.approx(1, abs=0.1)
    ours = gradient(layer(inputs).float().square().sum(), layer)
    theirs = gradient(exact(inputs.float()).square().sum(), exact)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_routed_experts_are_scored_with_the_weights_that_sample(tmp_path):
    model = adapted(load_model(write_checkpoint("llada2", tmp_path), dtype="bfloat16"), 1e-4)
    experts = model.backbone.get_base_model().model.layers[-1].mlp.experts
    states = torch.randn(500, model.backbone.config.hidden_size, generator=torch.Generator().manual_seed(0))
    inputs = states.bfloat16(), torch.arange(1000).view(500, 2) % 4, torch.ones(500, 2)
    with lora_merged(model), torch.no_grad():
        merged = experts(*inputs)
    assert torch.equal(experts(*inputs), merged)
    ours = gradient(experts(*inputs).float().square().sum(), experts)
    for layer in lora_layers(experts):
        del layer.forward
    assert not torch.equal(experts(*inputs), merged)
    theirs = gradient(experts(*inputs).float().square().sum(), experts)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_small_steps_of_a_whole_trained_module_add_up(stock_folder, ids):
    model = load_model(stock_folder()[0], attention="bidirectional", dtype="bfloat16")
    start = model.logits(ids)
    adapted(model, 0, modules_to_save=["embed_tokens", "model.norm", "lm_head"])
    assert torch.equal(model.logits(ids), start)
    model.logits(ids).float().square().sum().backward()
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:  # a step of Adam at a rate of 1e-5
            assert torch.equal(parameter - 1e-5 * parameter.grad.sign() != parameter, parameter.grad != 0)
