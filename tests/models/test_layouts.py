"""Checks each family against a forward pass in plain torch, which reads the authors' config keys and tensor names."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, silu
from torch.testing import assert_close

from layouts import FAMILIES, write_checkpoint
from rl_dlm.models.checkpoints.load import load_model

# The block size (None for bidirectional attention), the logit shift, the mask token and the stop tokens.
SPECS = {
    "llada": (None, False, "<|mdm_mask|>", ["<|eot_id|>", "<|endoftext|>"]),
    "llada_moe": (None, False, "<|mask|>", ["<|role_end|>", "<|endoftext|>"]),
    "llada2": (32, False, "<|mask|>", ["<|role_end|>", "<|endoftext|>"]),
    "dream": (None, True, "<|mask|>", ["<|im_end|>", "<|endoftext|>"]),
    "sdar": (4, False, "<|MASK|>", ["<|im_end|>", "<|endoftext|>"]),
    "a2d_qwen3": (None, False, "<|mask|>", ["<|im_end|>", "<|endoftext|>"]),
}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


class PlainModel:
    """Runs one row of [length] ids. There is a method for each set of tensor names."""

    def __init__(self, folder, block_size):
        self.config, self.block_size = read_config(folder), block_size
        self.tensors = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
        self.heads = self.config.get("n_heads") or self.config["num_attention_heads"]
        self.key_heads = self.config.get("n_kv_heads") or self.config["num_key_value_heads"]

    def linear(self, name, x):
        return linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, name, x):
        mean_square = x.square().mean(-1, keepdim=True)
        return self.tensors[f"{name}.weight"] * x / (mean_square + self.config["rms_norm_eps"]).sqrt()

    def mlp(self, name, x, gate="gate_proj", down="down_proj"):
        inner = silu(self.linear(f"{name}.{gate}", x)) * self.linear(f"{name}.up_proj", x)
        return self.linear(f"{name}.{down}", inner)

    def rotate(self, x):
        """RoPE on [length, heads, head_width]: the two halves of the rotated width form complex numbers."""
        half = int(x.shape[-1] * self.config.get("partial_rotary_factor", 1)) // 2
        angles = torch.arange(len(x))[:, None, None] * self.config["rope_theta"] ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=-1)

    def attention(self, query, key, value, norms=()):
        query = query.unflatten(1, (self.heads, -1))
        key, value = (x.unflatten(1, (self.key_heads, -1)) for x in (key, value))
        if norms:
            query, key = self.norm(norms[0], query), self.norm(norms[1], key)
        key_head = torch.arange(self.heads) // (self.heads // self.key_heads)
        scores = torch.einsum("qhd,khd->hqk", self.rotate(query), self.rotate(key)[:, key_head])
        if self.block_size:
            blocks = torch.arange(len(query)) // self.block_size
            scores[:, blocks[:, None] < blocks[None, :]] = -torch.inf
        return torch.einsum("hqk,khd->qhd", (scores / query.shape[-1] ** 0.5).softmax(-1), value[:, key_head]).flatten(
            1
        )

    def experts(self, name, x, weights):
        return sum(weights[:, [i]] * self.mlp(f"{name}.experts.{i}", x) for i in range(self.config["num_experts"]))

    def chosen(self, scores):
        return scores >= scores.topk(self.config["num_experts_per_tok"]).values[:, -1:]

    def llada(self, ids):
        x = self.tensors["model.transformer.wte.weight"][ids]
        for index in range(self.config["n_layers"]):
            block = f"model.transformer.blocks.{index}"
            normed = self.norm(f"{block}.attn_norm", x)
            attended = self.attention(*(self.linear(f"{block}.{letter}_proj", normed) for letter in "qkv"))
            x = x + self.linear(f"{block}.attn_out", attended)
            x = x + self.mlp(block, self.norm(f"{block}.ff_norm", x), gate="ff_proj", down="ff_out")
        return self.linear("model.transformer.ff_out", self.norm("model.transformer.ln_f", x))

    def llada2_experts(self, name, x):
        """The bias and the groups only choose the experts; the unbiased scores weigh them."""
        scores = self.linear(f"{name}.gate", x).sigmoid()
        groups = (scores + self.tensors[f"{name}.gate.expert_bias"]).unflatten(1, (self.config["n_group"], -1))
        group_scores = groups.topk(2).values.sum(-1)
        dropped = group_scores < group_scores.topk(self.config["topk_group"]).values[:, -1:]
        weights = scores * self.chosen(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1))
        weights = self.config["routed_scaling_factor"] * weights / weights.sum(-1, keepdim=True)
        return self.experts(name, x, weights) + self.mlp(f"{name}.shared_experts", x)

    def llada2(self, ids):
        x = self.tensors["model.word_embeddings.weight"][ids]
        widths = [heads * self.config["head_dim"] for heads in (self.heads, self.key_heads, self.key_heads)]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            fused = self.linear(f"{layer}.attention.query_key_value", self.norm(f"{layer}.input_layernorm", x))
            norms = (f"{layer}.attention.query_layernorm", f"{layer}.attention.key_layernorm")
            x = x + self.linear(f"{layer}.attention.dense", self.attention(*fused.split(widths, dim=1), norms))
            mlp = self.mlp if index < self.config["first_k_dense_replace"] else self.llada2_experts
            x = x + mlp(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x))
        return self.linear("lm_head", self.norm("model.norm", x))

    def llada_moe_experts(self, name, x):
        scores = self.linear(f"{name}.gate", x).softmax(-1)
        return self.experts(name, x, scores * self.chosen(scores))

    def qwen(self, ids):
        """Dream, SDAR, a2d and LLaDA-MoE all use Qwen's names."""
        x = self.tensors["model.embed_tokens.weight"][ids]
        mlp = self.llada_moe_experts if "num_experts" in self.config else self.mlp
        for index in range(self.config["num_hidden_layers"]):
            layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
            normed = self.norm(f"{layer}.input_layernorm", x)
            norms = () if self.config["model_type"] == "Dream" else (f"{attention}.q_norm", f"{attention}.k_norm")
            attended = self.attention(*(self.linear(f"{attention}.{letter}_proj", normed) for letter in "qkv"), norms)
            x = x + self.linear(f"{attention}.o_proj", attended)
            x = x + mlp(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x))
        head = "model.embed_tokens" if self.config["tie_word_embeddings"] else "lm_head"
        return self.linear(head, self.norm("model.norm", x))


def plain_logits(family, folder, ids, block_size, logit_shift):
    """[batch, length, vocab] logits, in which row i predicts token i."""
    model = PlainModel(folder, block_size)
    forward = {"llada": model.llada, "llada2": model.llada2}.get(family, model.qwen)
    logits = torch.stack([forward(row) for row in ids])
    return logits[:, (torch.arange(ids.shape[1]) - 1).clamp(min=0)] if logit_shift else logits


@pytest.mark.parametrize("name", FAMILIES)
def test_spec_and_logits_match_a_plain_forward_pass(name, tmp_path, capfd):
    block_size, logit_shift, mask_token, stop_tokens = SPECS[name]
    folder = write_checkpoint(name, tmp_path)
    model = load_model(folder, attention="bidirectional" if name == "a2d_qwen3" else None)
    assert model.spec.model_dump() == {
        "attention": "block_causal" if block_size else "bidirectional",
        "block_size": block_size,
        "block_origin": "sequence_start" if block_size else "prompt_end",
        "logit_shift": logit_shift,
        "first_token_from_prefix": False,
        "noise_tokens": None,
        "mask_id": model.tokenizer.get_vocab()[mask_token],
        "stop_ids": tuple(model.tokenizer.get_vocab()[token] for token in stop_tokens),
    }
    ids = torch.randint(len(model.tokenizer), (2, 40), generator=torch.Generator().manual_seed(0))  # Over one block.
    assert_close(model.logits(ids), plain_logits(name, folder, ids, block_size, logit_shift), atol=5e-5, rtol=0)
    assert not any(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert capfd.readouterr() == ("", "")

    text = "".join(map(chr, range(128)))
    chat = model.tokenizer.apply_chat_template([{"role": "user", "content": text}], return_dict=False)
    assert text + stop_tokens[0] in model.tokenizer.decode(chat)


def test_the_plain_forward_pass_gives_the_authors_logits(reference):
    facts = reference.facts
    block_size = facts["block_size"] if facts["attention"] == "block_causal" else None
    logits = plain_logits(reference.name, reference.folder, reference.ids, block_size, facts["logit_shift"])
    assert_close(logits, reference.logits, atol=5e-5, rtol=0)


def test_the_layouts_have_the_authors_tensor_names_and_config_keys(reference, tmp_path):
    def names(folder):
        """The two differ in their number of experts."""
        return {re.sub(r"\.experts\.\d+", ".experts.N", name) for name in load_file(folder / "model.safetensors")}

    folder = write_checkpoint(reference.name, tmp_path)
    assert names(folder) == names(reference.folder)
    ours, theirs = read_config(folder), read_config(reference.folder)
    assert ours.keys() <= theirs.keys()
    assert ours.pop("auto_map").items() <= theirs["auto_map"].items()
    differing = [key for key in ours if ours[key] != theirs[key]]
    assert [key for key in differing if not re.search("_size$|_token_id$|^max_|^num_experts", key)] == []
