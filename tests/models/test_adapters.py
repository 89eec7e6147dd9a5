"""peft's options: what it saves loads with its logits, and what trains here reloads as it was trained."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoTokenizer

from oracles import perturbed
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.export import export_model
from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.checkpoints.save import load_weights, save_model
from rl_dlm.models.lora import add_lora
from rl_dlm.training.dry_run.weightless import Weightless

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CAUSAL = {"attention": "block_causal", "block_size": 1}
ENDS = ["embed_tokens", "lm_head"]
TRAINABLE = {
    "token rows": {"trainable_token_indices": [5, 6, 30]},
    "tied token rows": {"trainable_token_indices": [5, 6, 30]},
    "whole modules": {"modules_to_save": [*ENDS, "input_layernorm"], "use_dora": True},
    "embeddings": {"target_modules": [*ENDS, "q_proj"], "use_rslora": True},
    "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}, "lora_bias": True, "lora_alpha": 5},
    "layers": {"layers_to_transform": [1], "exclude_modules": ["v_proj"], "init_lora_weights": "orthogonal"},
}
LOADABLE = TRAINABLE | {
    "biases": {"bias": "all"},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "added tokens": {"modules_to_save": ENDS},
    "added tokens' rows": {"trainable_token_indices": [32, 33]},
    "added tokens' tied rows": {"trainable_token_indices": [32, 33]},
    "added tokens, tied": {},
    "added tokens, tied and then trained apart": {"modules_to_save": ENDS},
    "added tokens, tied and kept so": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


def config_of(options):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options)


def save_with_peft(stock_folder, folder, name, options):
    base, stock = stock_folder(attention_bias=True, tie_word_embeddings="tied" in name)
    stock.name_or_path = str(base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    if "added" in name:
        tokenizer.add_tokens(["<plan>", "<new mask>"])
        stock.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if name == "embeddings":
        stock.get_input_embeddings().weight.data[4:] += 1
    theirs = perturbed(peft.get_peft_model(stock, config_of(options))).eval()
    theirs.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return theirs


@pytest.mark.parametrize("name", LOADABLE)
def test_an_adapter_from_peft_gives_pefts_logits(stock_folder, ids, tmp_path, name):
    theirs = save_with_peft(stock_folder, tmp_path / "adapter", name, LOADABLE[name])
    settings = CAUSAL | {"logit_shift": False}
    if "added" in name:
        ids[:, 3], settings["mask_token"] = 32, "<new mask>"
    expected = theirs(ids).logits
    model = load_model(tmp_path / "adapter", **settings)
    assert_close(model.logits(ids), expected, atol=2e-4, rtol=0)
    planned = Weightless(name=str(tmp_path / "adapter"), **settings).load()
    assert planned.backbone.num_parameters() == model.backbone.num_parameters()
    export_model(str(tmp_path / "adapter"), tmp_path / "exported", **settings)
    assert_close(load_model(tmp_path / "exported").logits(ids), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", TRAINABLE)
def test_an_adapter_reloads_as_trained_and_its_reference_stays_put(stock_folder, ids, tmp_path, name):
    model = load_model(stock_folder(attention_bias=True, tie_word_embeddings="tied" in name)[0], **CAUSAL)
    if name == "token rows":
        model.source = None  # so that the base is saved too, without peft's wrappers
    start = model.logits(ids)
    add_lora(model, config_of(TRAINABLE[name]))
    assert_close(model.logits(ids), start, atol=1e-4, rtol=0)
    trained = perturbed(model).logits(ids)
    assert (trained - start).abs().max() > 0.1
    with model.backbone.disable_adapter():
        assert_close(model.logits(ids), start, atol=1e-4, rtol=0)
    save_model(model, tmp_path / "adapter")
    assert_close(load_model(tmp_path / "adapter").logits(ids), trained, atol=2e-4, rtol=0)
    load_weights(perturbed(model), tmp_path / "adapter")
    assert torch.equal(model.logits(ids), trained)


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_trained_biases_reload_and_are_refused_where_they_would_do_harm(stock_folder, ids, tmp_path, bias):
    base, config = stock_folder(attention_bias=True)[0], config_of({"bias": bias})
    with pytest.raises(UserError, match="KL term"):
        add_lora(model := load_model(base, **CAUSAL), config, base_is_reference=True)
    with pytest.raises(UserError, match="bfloat16"):
        add_lora(load_model(base, dtype="bfloat16", **CAUSAL), config)
    add_lora(model, config)
    save_model(perturbed(model), tmp_path / "adapter")
    assert_close(load_model(tmp_path / "adapter").logits(ids), model.logits(ids), atol=2e-4, rtol=0)


def test_an_adapter_that_would_load_as_another_model_is_refused(stock_folder, tmp_path):
    folder = tmp_path / "adapter"
    save_with_peft(stock_folder, folder, "added tokens", {"target_modules": ["embed_tokens", "q_proj"]})
    with pytest.raises(UserError, match="lacks their rows of lm_head"):
        load_model(folder, **CAUSAL)
    file = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items() if "q_proj" in name}
    config = json.loads((folder / "adapter_config.json").read_text())
    save_file(tensors, file)
    for changes, message in [
        ({}, "2 missing: .*lora_embedding_A"),
        ({"target_modules": ["q_proj"], "layers_to_transform": [0]}, "2 unexpected"),
        ({"target_modules": ["q_proj"], "r": 2}, "wrong shape.*q_proj"),
        ({"modules_to_save": ["lm_head"]}, "missing.*lm_head"),
        ({"layer_replication": [[0, 1]]}, "sets layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*cannot be repeated"),
        ({"use_next_year_s_lora": True}, "use_next_year_s_lora.*Upgrade peft"),
    ]:
        (folder / "adapter_config.json").write_text(json.dumps(config | changes))
        with pytest.raises(UserError, match=f"^.*{message}.*$"):
            load_model(folder, **CAUSAL)
