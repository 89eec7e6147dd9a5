import json

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from torch.testing import assert_close

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.families import CAUSAL_TYPES, MASKED_TYPES
from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.checkpoints.save import save_model

BLOCKS = {"attention": "block_causal", "block_size": 4}
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
OWN_KEYS = {
    "mistral": {"sliding_window": None},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4},
}


@pytest.mark.parametrize("model_type", CAUSAL_TYPES)
def test_a_causal_lm_in_blocks_of_one_is_itself(stock_folder, ids, adapt, tmp_path, model_type):
    folder, stock = stock_folder(model_type, num_key_value_heads=2, **OWN_KEYS.get(model_type, {}))
    model = load_model(folder, attention="block_causal", block_size=1)
    assert_close(model.logits(ids)[:, 1:], stock(ids).logits[:, :-1], atol=1e-4, rtol=0)
    save_model(adapt(model), tmp_path / "adapter")
    assert_close(load_model(tmp_path / "adapter").logits(ids), model.logits(ids), atol=5e-4, rtol=0)


@pytest.mark.parametrize("model_type", MASKED_TYPES)
def test_a_masked_lm_is_bidirectional(stock_folder, ids, adapt, tmp_path, model_type):
    folder, stock = stock_folder(model_type, cls_token_id=1, sep_token_id=1)
    model = load_model(folder)
    assert_close(model.logits(ids), stock(ids).logits)
    save_model(adapt(model), tmp_path / "adapter")
    assert_close(load_model(tmp_path / "adapter").logits(ids), model.logits(ids), atol=5e-4, rtol=0)
    with pytest.raises(UserError, match="only be bidirectional"):
        load_model(folder, **BLOCKS)


def test_gpt2_as_first_published_has_no_prefix_and_stores_its_mask(stock_folder, ids):
    folder, _ = stock_folder("gpt2")
    expected = load_model(folder, **BLOCKS).logits(ids)
    tensors = {
        name.removeprefix("transformer."): t.clone() for name, t in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, folder / "model.safetensors")
    assert_close(load_model(folder, **BLOCKS).logits(ids), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`attention`"),
        ({"attention": "block_causal"}, "`block_size`"),
        (BLOCKS, "`mask_token`.*do not use: <mask>, <spare>$"),
        (BLOCKS | {"mask_token": "<nothing>"}, "not a single token"),
        (BLOCKS | {"mask_token": "<end>"}, "also ends a reply"),
        (BLOCKS | {"mask_token": 32}, "past the model's 32"),
        (BLOCKS | {"block_size": 0}, "block_size: .* not 0"),
        (BLOCKS | {"dtype": "int8"}, "^dtype: "),
        (BLOCKS | {"device": "gpu"}, "`device`"),
        (BLOCKS | {"device": "cuda:99"}, "no cuda:99"),
        (BLOCKS | {"revision": "main"}, "`revision`"),
        (BLOCKS | {"base": "elsewhere"}, "`base`"),
        ({"attention": "bidirectional", "block_origin": "sequence_start"}, "block_origin"),
    ],
)
def test_a_message_names_the_key_to_set(stock_folder, options, message):
    with pytest.raises(UserError, match=message):
        load_model(stock_folder(mask_token=None)[0], **options)


def test_settings_override_the_files(stock_folder):
    options = {"block_origin": "prompt_end", "logit_shift": False, "mask_token": "<spare>", "stop_tokens": ["z", 1]}
    model = load_model(stock_folder()[0], dtype=torch.bfloat16, **BLOCKS, **options)
    spec = model.spec
    assert (spec.block_origin, spec.logit_shift, spec.mask_id, spec.stop_ids) == ("prompt_end", False, 3, (29, 1))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["cut", "absent"])
def test_a_damaged_folder_gets_a_message(stock_folder, file, damage):
    path = stock_folder()[0] / file
    path.write_bytes(path.read_bytes()[:-50]) if damage == "cut" else path.unlink()
    with pytest.raises(UserError, match=path.stem):
        load_model(path.parent, **BLOCKS)


def test_a_run_folder_points_to_its_final_model(stock_folder, tmp_path):
    stock_folder(name="final")
    with pytest.raises(UserError, match=r"Did you mean .*final"):
        load_model(tmp_path)
    with pytest.raises(UserError, match="no model folder"):
        load_model(tmp_path / "absent")


def test_a_model_does_not_depend_on_its_files(stock_folder, ids):
    folder, _ = stock_folder()
    model = load_model(folder, **BLOCKS)
    expected = model.logits(ids)
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert_close(model.logits(ids), expected)


def test_an_adapter_keeps_to_its_base_s_hub_commit(stock_folder, adapt, ids, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(commit, seed):
        folder, _ = stock_folder(name=f"models--lab--tiny/snapshots/{commit}", seed=seed)
        (folder.parents[1] / "refs").mkdir(exist_ok=True)
        (folder.parents[1] / "refs/main").write_text(commit)

    publish("a" * 40, seed=0)
    model = adapt(load_model("lab/tiny", **BLOCKS))
    save_model(model, tmp_path / "adapter")
    publish("b" * 40, seed=1)
    assert_close(load_model(tmp_path / "adapter").logits(ids), model.logits(ids), atol=5e-4, rtol=0)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "lab/tiny"
    with pytest.raises(UserError, match="lab/absent is not a folder"):
        load_model("lab/absent")


def name_a_remote_class(folder, **changes):
    config = json.loads((folder / "tokenizer_config.json").read_text()) | changes
    config |= {"tokenizer_class": "DreamTokenizer", "auto_map": {"AutoTokenizer": ["remote.DreamTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    return config


def test_a_remote_tokenizer_with_only_vocab_and_merges(published, tmp_path):
    folder = published("dream").folder
    (folder / "tokenizer.json").unlink()
    tokens = [*sorted(ByteLevel.alphabet())[:253], "hi", "Ġhi", "12"]  # The special tokens follow, from 256.
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\nh i\nĠ hi\n1 2\n", encoding="utf-8")
    name_a_remote_class(folder)
    model = load_model(folder)
    save_model(model, tmp_path / "saved")
    for tokenizer in (model.tokenizer, load_model(tmp_path / "saved").tokenizer):
        # Qwen2 splits digits before it merges.
        assert tokenizer.encode("hi hi12<|im_end|>") == [253, 254, tokens.index("1"), tokens.index("2"), 258]
    assert (model.spec.mask_id, model.spec.stop_ids) == (260, (258, 256))
    assert "auto_map" not in (tmp_path / "saved/tokenizer_config.json").read_text()

    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate([*tokens, "xx"])}))
    with pytest.raises(UserError, match="disagree"):
        load_model(folder)


def test_a_mask_token_with_two_spellings_keeps_its_id(published):
    folder = published("sdar").folder
    name_a_remote_class(folder)
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("<|MASK|>", "<MASK>"))
    assert load_model(folder).spec.mask_id == 259
