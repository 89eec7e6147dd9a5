"""The lean layers against transformers' own, on a copy of the backbone that this package has never touched."""

import copy
import weakref

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from oracles import MASK, PROMPTS, STOP, VOCAB, gradient, make_model, perturbed
from rl_dlm import SamplingConfig, generate
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.lean.body import LEAN_TYPES
from rl_dlm.models.lora import add_lora
from rl_dlm.models.merging import lora_merged

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
SIZES |= {"num_key_value_heads": 2, "vocab_size": VOCAB, "pad_token_id": MASK, "bos_token_id": 0, "eos_token_id": STOP}
EXPERTS = {"num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 2}
CASES = [(model_type, EXPERTS if "moe" in model_type else {}) for model_type in LEAN_TYPES] + [
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "hidden_act": "gelu"}),
    ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}, "max_position_embeddings": 8}),
    ("qwen3", {"rms_norm_eps": 0.5}),
    ("glm4_moe", EXPERTS | {"use_qk_norm": True, "attention_bias": True}),
]
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9, 7]])


def lean_and_stock(model_type, settings):
    torch.manual_seed(0)
    stock = perturbed(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | settings)), 0.2
    ).eval()
    return DiffusionLM(copy.deepcopy(stock), None, make_model("bidirectional").spec).eval(), stock


def stock_logits(stock):
    return stock(IDS, attention_mask=torch.zeros(2, 1, 7, 7), use_cache=False).logits


def frozen_logits(model):
    with torch.no_grad(), model.with_frozen_weights():
        return model.logits(IDS)


@pytest.mark.parametrize(("model_type", "settings"), CASES)
def test_logits_and_gradients_are_the_stock_layers(model_type, settings):
    model, stock = lean_and_stock(model_type, settings)
    expected = stock_logits(stock)
    torch.testing.assert_close(frozen_logits(model), expected, atol=2e-5, rtol=0)
    logits = model.logits(IDS)
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=0)
    ours, theirs = gradient(logits.sin().mean(), model.backbone), gradient(expected.sin().mean(), stock)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_to_float32_as_the_stock_layers_are(model_type, autocast):
    model, stock = lean_and_stock(model_type, {})
    exact = stock_logits(stock)
    if not autocast:
        model, stock = model.bfloat16(), stock.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        theirs, *ours = (
            (logits - exact).abs().mean() for logits in (stock_logits(stock), model.logits(IDS), frozen_logits(model))
        )
    assert 0 < max(ours) < 1.3 * theirs


@pytest.mark.parametrize("targets", [["q_proj", "v_proj", "down_proj"], "all-linear"])
def test_an_adapter_is_pefts_whether_it_is_live_merged_or_off(targets):
    model, stock = lean_and_stock("qwen2", {})
    base, config = stock_logits(stock), peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets)
    add_lora(model, config)
    stock = peft.get_peft_model(stock, config)
    stock.load_state_dict(perturbed(model.backbone, 0.2).state_dict())
    expected = stock_logits(stock)
    assert (expected - base).abs().max() > 0.1
    with lora_merged(model):
        merged = frozen_logits(model)
    for logits in (merged, frozen_logits(model), live := model.logits(IDS)):
        torch.testing.assert_close(logits, expected, atol=2e-5, rtol=0)
    ours, theirs = gradient(live.sin().mean(), model.backbone), gradient(expected.sin().mean(), stock)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)
    with model.backbone.disable_adapter():
        torch.testing.assert_close(frozen_logits(model), base, atol=2e-5, rtol=0)


def stored_bytes(model):
    return sum(
        {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.parameters()}.values()
    )


def test_sampling_joins_matrices_without_a_second_copy_and_sees_later_updates():
    model, stock = lean_and_stock("qwen3", {})
    before, attention = stored_bytes(model), model.backbone.model.layers[0].self_attn
    generate(model, PROMPTS, SamplingConfig(max_new_tokens=4))
    assert attention.q_proj.weight.untyped_storage() is attention.v_proj.weight.untyped_storage()
    assert stored_bytes(model) == before
    torch.testing.assert_close(model.backbone.state_dict(), stock.state_dict(), atol=0, rtol=0)
    for network, logits in ((model, model.logits(IDS)), (stock, stock_logits(stock))):
        logits.sin().mean().backward()
        torch.optim.SGD(network.parameters(), lr=0.1).step()
    torch.testing.assert_close(frozen_logits(model), stock_logits(stock), atol=2e-5, rtol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_weights_in_one_flat_buffer_stay_there(order):
    """ZeRO-1 and ZeRO-2 update such a buffer, in whatever order it holds the weights."""
    model, stock = lean_and_stock("llama", {})
    parameters = list(model.parameters())[::order]
    flat = torch.nn.utils.parameters_to_vector(parameters).detach()
    torch.nn.utils.vector_to_parameters(flat, parameters)
    torch.testing.assert_close(frozen_logits(model), stock_logits(stock), atol=2e-5, rtol=0)
    assert all(parameter.untyped_storage() is flat.untyped_storage() for parameter in parameters)


def test_a_dropped_model_frees_its_weights_without_the_garbage_collector():
    model, _ = lean_and_stock("qwen3", {})
    frozen_logits(model)
    weight = weakref.ref(model.backbone.model.layers[0].mlp.up_proj.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["up_proj"], "all-linear"])
def test_merged_sampling_leaves_nothing_behind_and_repeats_bit_for_bit(targets):
    model, _ = lean_and_stock("llama", {"hidden_size": 24})
    add_lora(model, peft.LoraConfig(r=2, target_modules=targets))
    before, copies, logits = stored_bytes(perturbed(model, 0.2)), {}, []
    for _ in range(2):
        with lora_merged(model, copies):
            logits.append(frozen_logits(model))
            assert not copies and stored_bytes(model) == before
        assert copies and stored_bytes(model) == before
    assert torch.equal(*logits)


@pytest.mark.parametrize("saved", ["mlp", "self_attn", "input_layernorm"])
def test_modules_that_train_in_float32_beside_a_bfloat16_base_sample_as_they_score(saved):
    model = lean_and_stock("qwen3", {})[0].bfloat16()
    targets = ["up_proj"] if saved == "self_attn" else ["q_proj"]
    add_lora(model, peft.LoraConfig(r=2, target_modules=targets, modules_to_save=[saved]))
    perturbed(model, 0.2)
    assert (frozen_logits(model) - model.logits(IDS)).abs().mean() < 0.03


def test_a_model_that_sampled_in_inference_mode_still_trains():
    model, _ = lean_and_stock("llama", {})
    with torch.inference_mode():
        generate(model, PROMPTS, SamplingConfig(max_new_tokens=4))
    assert gradient(model.logits(IDS).sum(), model.backbone).any()
