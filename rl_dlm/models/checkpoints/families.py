"""Maps each model family on a stock transformers class. A new family is one entry of `FAMILIES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rl_dlm.errors import UserError
from rl_dlm.models.spec import Attention

Config = Mapping[str, Any]

# Types whose `base_model` and output head are the whole model, and whose attention is plain.
CAUSAL_TYPES = (
    "llama",
    "mistral",
    "ministral3",
    "qwen2",
    "qwen3",
    "qwen2_moe",
    "qwen3_moe",
    "glm4_moe",
    "smollm3",
    "olmo2",
    "gpt2",
)
MASKED_TYPES = ("modernbert", "bert", "roberta", "xlm-roberta")


@dataclass(frozen=True)
class Family:
    """Says how to recognise a family's checkpoints, and how their config and tensors map on a stock class."""

    name: str
    model_types: tuple[str, ...]
    to_stock: Callable[[Config], Config]
    """Translates the authors' config.json into a stock one. Raises if the network differs from the stock class's."""
    attention: Attention | None
    """The attention pattern, or None if the files do not state it."""
    marker: str = "model_type"
    """A config key that tells this family from a later entry of the same model type."""
    architecture: str | None = None
    """The same for a class, which the config names in `architectures` or `auto_map`."""
    block_size: int | None = None
    """The published block size, for block-causal attention."""
    logit_shift: bool = False
    first_token_from_prefix: bool = False
    mask_token: str | None = None
    """The mask token's text, for files that declare none."""
    uniform_noise: bool = False
    """Whether it denoises random tokens, and so has no mask token."""
    renames: tuple[tuple[str, str], ...] = ()
    """Pairs of the authors' and the stock name. Each matches whole dotted components; `^` anchors it at the start."""
    fused_qkv: str | None = None
    """The module that holds the rows of q_proj, k_proj and v_proj in one matrix."""
    stacked_experts: bool = False
    """Whether the files hold a layer's experts in two tensors, as the stock class does."""
    second_copy: tuple[str, str] | None = None
    """The prefix of a second copy of the network, and that of the first. The files hold only its buffers."""
    unused: str | None = None
    """The prefix of tensors that are not loaded, and that an export gets back unchanged."""
    published: bool = True
    """False for a stock checkpoint, which has no layout of its own."""


def _require(config: Config, **allowed: tuple[Any, ...]) -> None:
    for key, values in allowed.items():
        if config.get(key) not in values:
            raise UserError(
                f"This {config['model_type']} checkpoint has {key} = {config.get(key)!r} in config.json, which no "
                f"stock transformers class computes. Only checkpoints with {key} = {values[0]!r} can be loaded."
            )


_OFF = (False, None)


def _same_as(stock_type: str) -> Callable[[Config], Config]:
    def to_stock(config: Config) -> Config:
        _require(config, use_mrope=_OFF)
        return {**config, "model_type": stock_type}

    return to_stock


def _llada(config: Config) -> Config:
    _require(
        config,
        block_type=("llama",),
        activation_type=("silu",),
        layer_norm_type=("rms",),
        layer_norm_with_affine=(True, None),
        block_group_size=(1, None),
        rope=(True,),
        **dict.fromkeys(
            ("alibi", "attention_layer_norm", "input_emb_norm", "scale_logits", "include_bias", "bias_for_layer_norm"),
            _OFF,
        ),
    )
    return {
        "model_type": "qwen2" if config.get("include_qkv_bias") else "llama",  # Qwen2 is Llama with q, k, v biases.
        "vocab_size": config.get("embedding_size") or config["vocab_size"],
        "hidden_size": config["d_model"],
        "intermediate_size": config.get("mlp_hidden_size") or config["mlp_ratio"] * config["d_model"],
        "num_hidden_layers": config["n_layers"],
        "num_attention_heads": config["n_heads"],
        "num_key_value_heads": config.get("n_kv_heads")
        or (1 if config.get("multi_query_attention") else config["n_heads"]),
        "max_position_embeddings": config["max_sequence_length"],
        "rope_theta": config.get("rope_theta", 10000.0),
        "rms_norm_eps": config.get("rms_norm_eps", 1e-5),
        "tie_word_embeddings": config.get("weight_tying", True),
        "bos_token_id": config.get("bos_token_id"),
        "eos_token_id": config.get("eos_token_id"),
    }


def _llada_moe(config: Config) -> Config:
    _require(
        config,
        qk_layernorm=(True,),
        partial_rotary_factor=(1, None),
        clip_qkv=(None,),
        shared_expert_intermediate_size=(None,),
        moe_router_enable_expert_bias=_OFF,
        moe_router_score_function=("softmax", None),
    )
    return {
        "rms_norm_eps": 1e-5,
        **config,
        "model_type": "qwen3_moe",
        "num_key_value_heads": config.get("num_key_value_heads") or config["num_attention_heads"],
        "intermediate_size": config["dense_intermediate_size"],
        "moe_intermediate_size": config["expert_intermediate_size"],
        "mlp_only_layers": [layer for layer, sparse in enumerate(config["moe_layer_freq"]) if not sparse],
        "norm_topk_prob": False,  # The authors' code ignores this key.
    }


def _llada2(config: Config) -> Config:
    if "expert_capacity" in config:
        raise UserError(
            "LLaDA2.2 is not supported: its router picks experts per block (expert_capacity in config.json) and its "
            "sampler inserts and deletes tokens. Use LLaDA2.0 or LLaDA2.1."
        )
    _require(config, use_bias=_OFF, norm_head=_OFF, score_function=("sigmoid", None))
    authors_defaults = {
        "rms_norm_eps": 1e-5,
        "use_qk_norm": True,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 0,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }
    return {
        **authors_defaults,
        **config,
        "model_type": "glm4_moe",
        "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "attention_bias": bool(config.get("use_qkv_bias")),
        "n_routed_experts": config["num_experts"],
        "n_shared_experts": config.get("num_shared_experts") or 0,
        "norm_topk_prob": config["num_experts_per_tok"] > 1,  # The authors' code ignores this key.
    }


def _nemotron(config: Config) -> Config:
    _require(config, dlm_paradigm=("bidirectional", "block_diff", None), sliding_window=(None,), vision_config=(None,))
    _require(config, attention_bias=_OFF, mlp_bias=_OFF)
    return {**config, "model_type": "ministral3", "sliding_window": None}


def _rnd1(config: Config) -> Config:
    """The authors' class overwrites every key with Qwen3-30B-A3B's, so their file may lack some, or hold wrong ones."""
    sizes = {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 40960,
    }
    given = {key: config[key] for key in (*sizes, "eos_token_id", "pad_token_id") if config.get(key) is not None}
    return sizes | given | {"model_type": "qwen3_moe", "norm_topk_prob": True, "rope_theta": 1e6, "rms_norm_eps": 1e-6}


def _diffusion_gemma(config: Config) -> Config:
    text = {"model_type": config["model_type"], **config["text_config"]}
    _require(text, use_bidirectional_attention=("vision", None))
    fixed = {"enable_moe_block": True, "attention_k_eq_v": True, "final_logit_softcapping": 30.0}
    absent = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    return fixed | text | absent | {"model_type": "gemma4_text"}


_GEMMA: dict[str, Any] = {"attention": "causal_prefix", "block_size": 256, "uniform_noise": True}

# fmt: off
FAMILIES = (
    Family("LLaDA-MoE", ("llada", "lladamoe"), _llada_moe, "bidirectional", marker="num_experts",
           mask_token="<|mask|>"),
    Family("LLaDA", ("llada",), _llada, "bidirectional", mask_token="<|mdm_mask|>", renames=(
        ("^model.transformer.wte", "^model.embed_tokens"),
        ("^model.transformer.ln_f", "^model.norm"),
        ("^model.transformer.ff_out", "^lm_head"),
        ("^model.transformer.blocks", "^model.layers"),
        ("q_proj", "self_attn.q_proj"),
        ("k_proj", "self_attn.k_proj"),
        ("v_proj", "self_attn.v_proj"),
        ("attn_out", "self_attn.o_proj"),
        ("ff_proj", "mlp.gate_proj"),
        ("up_proj", "mlp.up_proj"),
        ("ff_out", "mlp.down_proj"),
        ("attn_norm", "input_layernorm"),
        ("ff_norm", "post_attention_layernorm"),
    )),
    Family("LLaDA2", ("llada2_moe",), _llada2, "block_causal", block_size=32, mask_token="<|mask|>",
           fused_qkv="query_key_value", renames=(
        ("word_embeddings", "embed_tokens"),
        ("attention", "self_attn"),
        ("dense", "o_proj"),
        ("query_layernorm", "q_norm"),
        ("key_layernorm", "k_norm"),
        ("expert_bias", "e_score_correction_bias"),
    )),
    Family("Dream", ("Dream",), _same_as("qwen2"), "bidirectional", logit_shift=True, mask_token="<|mask|>"),
    Family("SDAR", ("sdar",), _same_as("qwen3"), "block_causal", block_size=4, mask_token="<|MASK|>"),
    Family("SDAR-MoE", ("sdar_moe",), _same_as("qwen3_moe"), "block_causal", block_size=4, mask_token="<|MASK|>"),
    Family("Fast-dLLM v2", ("Fast_dLLM_Qwen",), _same_as("qwen2"), "block_causal", block_size=32, logit_shift=True,
           first_token_from_prefix=True, mask_token="|<MASK>|"),
    Family("Stable-DiffCoder", ("llama",), dict, "block_causal", architecture="StableDiffcoderForCausalLM",
           block_size=4, mask_token="<[MASK_TOKEN]>"),
    Family("RND1", ("rnd1",), _rnd1, "bidirectional", logit_shift=True),
    Family("Nemotron-Labs-Diffusion", ("nemotron_labs_diffusion",), _nemotron, "causal_prefix", block_size=32,
           renames=(("^encoder", "^model"), ("^diffusion_head", "^lm_head"))),
    Family("DiffusionGemma", ("diffusion_gemma",), _diffusion_gemma, **_GEMMA, renames=(("^model.decoder", "^model"),),
           stacked_experts=True, second_copy=("model.encoder.language_model.", "model.decoder."),
           unused="model.encoder."),
    Family("DiffusionGemma's text network", ("gemma4_text",), dict, **_GEMMA, architecture="DiffusionGemmaText",
           published=False),
    Family("a2d Qwen3", ("a2d-qwen3",), _same_as("qwen3"), None, block_size=32, mask_token="<|mask|>"),
    Family("a2d Qwen2", ("a2d-qwen2",), _same_as("qwen2"), None, block_size=32, mask_token="<|mask|>"),
    Family("a2d Llama", ("a2d-llama",), _same_as("llama"), None, block_size=32, mask_token="<|mask|>"),
    Family("causal LM", CAUSAL_TYPES, dict, None, logit_shift=True, published=False),
    Family("masked LM", MASKED_TYPES, dict, "bidirectional", published=False),
)
# fmt: on


def named_classes(config: Config) -> set[str]:
    """Lists the model classes that a config names, in `architectures` and `auto_map`."""
    remote = (str(name).rpartition(".")[2] for key, name in (config.get("auto_map") or {}).items() if "Model" in key)
    return {*map(str, config.get("architectures") or ()), *remote}


def find_family(config: Config) -> Family:
    """Returns the family that a config.json belongs to, or raises an error that lists the supported model types."""
    model_type = config.get("model_type")
    for family in FAMILIES:
        is_named = family.architecture is None or family.architecture in named_classes(config)
        if model_type in family.model_types and family.marker in config and is_named:
            return family
    types = (name for family in FAMILIES if family.architecture is None for name in family.model_types)
    known = ", ".join(dict.fromkeys(types))
    raise UserError(f"config.json has model_type {model_type!r}, which cannot be loaded. These can: {known}.")
