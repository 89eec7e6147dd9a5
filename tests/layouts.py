"""Writes tiny random checkpoints in the layouts that the model families are published in.

Config keys, tensor names and special tokens are spelled out here, and nothing is taken from `rl_dlm`, so that a mistake
in its tables shows. The tokenizer has one token for each byte, and then the family's special tokens.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BYTES, VOCAB, POSITIONS, LAYERS = 256, 264, 4096, 2
WIDTH, HEADS, HEAD_WIDTH, MLP_WIDTH, EXPERT_WIDTH = 64, 4, 16, 96, 16

END_OF_TEXT = "<|endoftext|>"
END_OF_TEXT_ID = BYTES  # It is every family's first special token.
QWEN_TOKENS = (END_OF_TEXT, "<|im_start|>", "<|im_end|>")
ROLE_TOKENS = (END_OF_TEXT, "<|startoftext|>", "<role>", "</role>", "<|role_end|>", "<|mask|>")


@dataclass(frozen=True)
class Layout:
    config: dict
    shapes: dict[str, tuple[int, ...]]
    special_tokens: tuple[str, ...]
    tokenizer_config: dict
    generation_config: dict = field(default_factory=dict)


def _chat_template(before_role, after_role, turn_end):
    turn = before_role + "{{ message.role }}" + after_role + "{{ message.content }}" + turn_end
    reply = before_role + "assistant" + after_role
    return "{% for message in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + reply + "{% endif %}"


QWEN_TEMPLATE = _chat_template("<|im_start|>", "{{ '\\n' }}", "<|im_end|>{{ '\\n' }}")
ROLE_TEMPLATE = _chat_template("<role>", "</role>", "<|role_end|>")
# The keys that every family but dense LLaDA spells as transformers does.
COMMON_CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": POSITIONS,
    "hidden_act": "silu",
    "rope_scaling": None,
    "tie_word_embeddings": False,
}
QWEN_CONFIG = COMMON_CONFIG | {
    "intermediate_size": MLP_WIDTH,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "sliding_window": None,
    "use_sliding_window": False,
}
# As in Qwen3, the heads together are wider than the model.
QWEN3_WIDTH = 48
QWEN3_CONFIG = QWEN_CONFIG | {"hidden_size": QWEN3_WIDTH, "head_dim": HEAD_WIDTH, "attention_bias": False}


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _numbered(prefix, modules):
    return {f"{prefix}.{index}.{name}": shape for index, shapes in enumerate(modules) for name, shape in shapes.items()}


def _mlp(inner, width=WIDTH):
    return {"gate_proj.weight": (inner, width), "up_proj.weight": (inner, width), "down_proj.weight": (width, inner)}


def _experts(count):
    return {"gate.weight": (count, WIDTH)} | _numbered("experts", [_mlp(EXPERT_WIDTH)] * count)


def _layer_norms(width):
    return {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}


def _qwen_shapes(width, key_heads, mlp, *, biases=False, head=True):
    """Qwen2's tensors, with `biases` on queries, keys and values; otherwise Qwen3's, with norms on queries and keys."""
    queries, keys = HEADS * HEAD_WIDTH, key_heads * HEAD_WIDTH
    attention = {
        "q_proj.weight": (queries, width),
        "k_proj.weight": (keys, width),
        "v_proj.weight": (keys, width),
        "o_proj.weight": (width, queries),
    }
    if biases:
        attention |= {"q_proj.bias": (queries,), "k_proj.bias": (keys,), "v_proj.bias": (keys,)}
    else:
        attention |= {"q_norm.weight": (HEAD_WIDTH,), "k_norm.weight": (HEAD_WIDTH,)}
    layer = _layer_norms(width) | _under("self_attn", attention) | _under("mlp", mlp)
    shapes = {"model.embed_tokens.weight": (VOCAB, width), "model.norm.weight": (width,)}
    return shapes | _numbered("model.layers", [layer] * LAYERS) | ({"lm_head.weight": (VOCAB, width)} if head else {})


def _llada():
    tokens = (END_OF_TEXT, "<|startoftext|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|mdm_mask|>")
    config = {
        "model_type": "llada",
        "architectures": ["LLaDAModelLM"],
        "auto_map": {"AutoModel": "modeling_llada.LLaDAModelLM"},
        "vocab_size": VOCAB,
        "embedding_size": VOCAB,
        "d_model": WIDTH,
        "n_layers": LAYERS,
        "n_heads": HEADS,
        "n_kv_heads": HEADS,
        "mlp_hidden_size": MLP_WIDTH,
        "mlp_ratio": 4,
        "max_sequence_length": POSITIONS,
        "block_type": "llama",
        "activation_type": "silu",
        "layer_norm_type": "rms",
        "rms_norm_eps": 1e-5,
        "rope": True,
        "rope_theta": 5e5,
        "alibi": False,
        "include_bias": False,
        "include_qkv_bias": False,
        "weight_tying": False,
        "eos_token_id": END_OF_TEXT_ID,
        "pad_token_id": END_OF_TEXT_ID,
        "mask_token_id": BYTES + tokens.index("<|mdm_mask|>"),
    }
    block = {
        "attn_norm.weight": (WIDTH,),
        "q_proj.weight": (WIDTH, WIDTH),
        "k_proj.weight": (WIDTH, WIDTH),
        "v_proj.weight": (WIDTH, WIDTH),
        "attn_out.weight": (WIDTH, WIDTH),
        "ff_norm.weight": (WIDTH,),
        "ff_proj.weight": (MLP_WIDTH, WIDTH),
        "up_proj.weight": (MLP_WIDTH, WIDTH),
        "ff_out.weight": (WIDTH, MLP_WIDTH),
    }
    outside = {"wte.weight": (VOCAB, WIDTH), "ln_f.weight": (WIDTH,), "ff_out.weight": (VOCAB, WIDTH)}
    shapes = _under("model.transformer", outside | _numbered("blocks", [block] * LAYERS))
    template = "{{ bos_token }}" + _chat_template(
        "<|start_header_id|>", "<|end_header_id|>{{ '\\n\\n' }}", "<|eot_id|>"
    )
    return Layout(config, shapes, tokens, {"bos_token": "<|startoftext|>", "chat_template": template})


def _llada_moe():
    config = COMMON_CONFIG | {
        "model_type": "llada",
        "architectures": ["LLaDAMoEModel"],
        "auto_map": {"AutoModel": "modeling_lladamoe.LLaDAMoEModelLM"},
        "num_key_value_heads": HEADS,
        "dense_intermediate_size": MLP_WIDTH,
        "expert_intermediate_size": EXPERT_WIDTH,
        "shared_expert_intermediate_size": None,
        "moe_layer_freq": [1] * LAYERS,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_router_score_function": "softmax",
        "norm_topk_prob": None,
        "qk_layernorm": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e4,
        "eos_token_id": END_OF_TEXT_ID,
        "pad_token_id": END_OF_TEXT_ID,
    }
    shapes = _qwen_shapes(WIDTH, HEADS, _experts(config["num_experts"]))
    # No file declares the mask token: it is only in the vocabulary.
    return Layout(config, shapes, ROLE_TOKENS, {"bos_token": "<|startoftext|>", "chat_template": ROLE_TEMPLATE})


def _llada2():
    experts, key_heads = 8, 2
    config = COMMON_CONFIG | {
        "model_type": "llada2_moe",
        "architectures": ["LLaDA2MoeModelLM"],
        "auto_map": {"AutoModel": "modeling_llada2_moe.LLaDA2MoeModel"},
        "num_key_value_heads": key_heads,
        "head_dim": HEAD_WIDTH,
        "intermediate_size": MLP_WIDTH,
        "moe_intermediate_size": EXPERT_WIDTH,
        "first_k_dense_replace": 1,
        "num_experts": experts,
        "num_experts_per_tok": 3,
        "num_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-6,
        "rope_theta": 6e5,
        "sliding_window": 4096,
        "use_sliding_window": False,
        "use_bias": False,
        "use_qkv_bias": False,
        "pad_token_id": END_OF_TEXT_ID,
    }
    attention = {
        "query_key_value.weight": ((HEADS + 2 * key_heads) * HEAD_WIDTH, WIDTH),
        "query_layernorm.weight": (HEAD_WIDTH,),
        "key_layernorm.weight": (HEAD_WIDTH,),
        "dense.weight": (WIDTH, HEADS * HEAD_WIDTH),
    }
    sparse = _experts(experts) | {"gate.expert_bias": (experts,)} | _under("shared_experts", _mlp(EXPERT_WIDTH))
    layer = _layer_norms(WIDTH) | _under("attention", attention)
    shapes = {
        "model.word_embeddings.weight": (VOCAB, WIDTH),
        **_numbered("model.layers", [layer | _under("mlp", mlp) for mlp in (_mlp(MLP_WIDTH), sparse)]),
        "model.norm.weight": (WIDTH,),
        "lm_head.weight": (VOCAB, WIDTH),
    }
    tokenizer_config = {"bos_token": "<|startoftext|>", "mask_token": "<|mask|>", "chat_template": ROLE_TEMPLATE}
    return Layout(config, shapes, ROLE_TOKENS, tokenizer_config)


def _dream():
    tokens = (*QWEN_TOKENS, "<|beginoftext|>", "<|mask|>")
    config = QWEN_CONFIG | {
        "model_type": "Dream",
        "architectures": ["DreamModel"],
        "auto_map": {"AutoModel": "modeling_dream.DreamModel"},
        "use_mrope": False,
        "eos_token_id": END_OF_TEXT_ID,
        "pad_token_id": END_OF_TEXT_ID,
        "mask_token_id": BYTES + tokens.index("<|mask|>"),
    }
    shapes = _qwen_shapes(WIDTH, config["num_key_value_heads"], _mlp(MLP_WIDTH), biases=True)
    tokenizer_config = {"bos_token": "<|beginoftext|>", "mask_token": "<|mask|>", "chat_template": QWEN_TEMPLATE}
    return Layout(config, shapes, tokens, tokenizer_config, {"eos_token_id": END_OF_TEXT_ID, "mask_token_id": None})


def _sdar():
    tokens = (*QWEN_TOKENS, "<|MASK|>")
    config = QWEN3_CONFIG | {
        "model_type": "sdar",
        "architectures": ["SDARForCausalLM"],
        "auto_map": {"AutoModel": "modeling_sdar.SDARModel"},
        "attn_implementation": "flex_attention",
        "eos_token_id": END_OF_TEXT_ID,
    }
    shapes = _qwen_shapes(QWEN3_WIDTH, config["num_key_value_heads"], _mlp(MLP_WIDTH, QWEN3_WIDTH))
    generation_config = {"eos_token_id": [BYTES + tokens.index("<|im_end|>"), END_OF_TEXT_ID]}
    return Layout(config, shapes, tokens, {"mask_token": "<|MASK|>", "chat_template": QWEN_TEMPLATE}, generation_config)


def _a2d_qwen3():
    tokens = (*QWEN_TOKENS, "<|mask|>")
    config = QWEN3_CONFIG | {
        "model_type": "a2d-qwen3",
        "architectures": ["A2DQwen3LMHeadModel"],
        "auto_map": {"AutoModel": "modeling_qwen3.A2DQwen3Model"},
        "layer_types": ["full_attention"] * LAYERS,
        "tie_word_embeddings": True,
        "eos_token_id": BYTES + tokens.index("<|im_end|>"),
        "pad_token_id": END_OF_TEXT_ID,
    }
    shapes = _qwen_shapes(QWEN3_WIDTH, config["num_key_value_heads"], _mlp(MLP_WIDTH, QWEN3_WIDTH), head=False)
    tokenizer_config = {"eos_token": "<|im_end|>", "mask_token": "<|mask|>", "chat_template": QWEN_TEMPLATE}
    return Layout(config, shapes, tokens, tokenizer_config)


def _renamed(layout, model_type, shapes=None, **config):
    """A family that differs from another in its name, and little else."""
    config = {key: value for key, value in layout.config.items() if key not in ("architectures", "auto_map")} | config
    return replace(layout, config=config | {"model_type": model_type}, shapes=shapes or layout.shapes)


def _newer():
    moe = {"hidden_size": WIDTH, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_WIDTH}
    experts = _qwen_shapes(WIDTH, 2, _experts(4))
    llama = {name: shape for name, shape in _dream().shapes.items() if not name.endswith("bias")}
    nemotron = {name.replace("model.", "encoder.").replace("lm_head", "diffusion_head"): s for name, s in llama.items()}
    rope = {
        "rope_type": "default",
        "rope_theta": 1e6,
        "llama_4_scaling_beta": 0.1,
        "original_max_position_embeddings": 16,
    }
    return {
        "sdar_moe": _renamed(_sdar(), "sdar_moe", experts, **moe),
        "rnd1": _renamed(_sdar(), "rnd1", experts, **moe, mask_token_id=VOCAB - 1, sliding_window=False),
        "fast_dllm_v2": _renamed(_dream(), "Fast_dLLM_Qwen", bd_size=32),
        "stable_diffcoder": _renamed(_dream(), "llama", llama, architectures=["StableDiffcoderForCausalLM"]),
        "nemotron_diffusion": _renamed(
            _dream(), "nemotron_labs_diffusion", nemotron, head_dim=HEAD_WIDTH, rope_parameters=rope
        ),
    }


LAYOUTS = {
    "llada": _llada(),
    "llada_moe": _llada_moe(),
    "llada2": _llada2(),
    "dream": _dream(),
    "sdar": _sdar(),
    "a2d_qwen3": _a2d_qwen3(),
}
FAMILIES = tuple(LAYOUTS)
"""Those that `tests/models/test_layouts.py` also has a plain forward pass for."""
NEWER = tuple(_newer())
LAYOUTS |= _newer()


def _random_tensor(name, shape, generator):
    """Norms and biases are random too, so that a mix-up of two changes the logits."""
    noise = torch.randn(shape, generator=generator)
    if name.endswith("bias"):
        return 0.2 * noise
    return 1 + 0.2 * noise if len(shape) == 1 else noise / shape[1] ** 0.5


def _write_tokenizer(layout, folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(layout.special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    added = {BYTES + index: {"content": token, "special": True} for index, token in enumerate(layout.special_tokens)}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "added_tokens_decoder": added,
        "eos_token": END_OF_TEXT,
        "pad_token": END_OF_TEXT,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config | layout.tokenizer_config))


def write_diffusion_gemma(folder, vocab=VOCAB, canvas=4, window=6, dtype=torch.float32):
    """Saves a tiny model of transformers' own class, and returns that. Ids past the bytes are special tokens."""
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    text = {
        "vocab_size": vocab,
        "hidden_size": 32,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": window,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 8,
        "use_bidirectional_attention": "vision",
    }
    vision = {"model_type": "gemma4_vision", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}
    stop = min(END_OF_TEXT_ID, vocab - 1)
    config = DiffusionGemmaConfig(text_config=text, vision_config=vision, canvas_length=canvas, eos_token_id=[stop])
    model, generator = DiffusionGemmaForBlockDiffusion(config).eval(), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data = _random_tensor(name, parameter.shape, generator)
    for stack in (model.model.encoder.language_model, model.model.decoder):
        for index, layer in enumerate(stack.layers):
            layer.layer_scalar.fill_(0.75 + index / 2)
    model.to(dtype).save_pretrained(folder)
    if vocab == VOCAB:
        _write_tokenizer(Layout({}, {}, QWEN_TOKENS, {"chat_template": QWEN_TEMPLATE}), folder)
    else:
        words = Tokenizer(models.WordLevel({str(token): token for token in range(vocab)}, "0"))
        words.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return model


def write_checkpoint(family: str, folder: Path) -> Path:
    """Writes the same bfloat16 checkpoint of one of `FAMILIES` at every call, and returns `folder`.

    As in published models, there are a few more embeddings than tokens. To load `a2d_qwen3`, set `attention`.
    """
    if family == "diffusion_gemma":
        write_diffusion_gemma(folder, canvas=16)
        return folder
    layout, generator = LAYOUTS[family], torch.Generator().manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(layout.config))
    if layout.generation_config:
        (folder / "generation_config.json").write_text(json.dumps(layout.generation_config))
    tensors = {name: _random_tensor(name, shape, generator).bfloat16() for name, shape in layout.shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _write_tokenizer(layout, folder)
    return folder
