"""Finds the stock transformers config and class that compute a checkpoint's network."""

import dataclasses
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.families import MASKED_TYPES, Config, find_family

# Stock classes read these although their configs may not declare them.
_UNDECLARED_KEYS = {"head_dim", "rope_theta", "rope_scaling", "partial_rotary_factor"}
_UNDECLARED_KEYS |= {"global_head_dim", "num_global_key_value_heads", "per_layer_config"}
GEMMA_TEXT = "gemma4_text"
_AUTHORS_KEYS = {"model_type", "architectures", "transformers_version"}


def stock_config(config: Config) -> PreTrainedConfig:
    """Translates the content of a config.json into a stock config. Refuses what the stock class cannot compute."""
    family = find_family(config)
    if "quantization_config" in config:
        raise UserError("This checkpoint is already quantised. Load the original one, with `load_in_4bit` if need be.")
    try:
        values: dict[str, Any] = dict(family.to_stock(config))
    except KeyError as error:
        raise UserError(f"The config.json of a {family.name} checkpoint must have the key {error}.") from error
    if values["model_type"] not in CONFIG_MAPPING:
        raise UserError(
            f"{family.name} needs a newer transformers than {transformers.__version__}, which has no "
            f"{values['model_type']}. Run: pip install --upgrade transformers"
        )
    config_class = CONFIG_MAPPING[values["model_type"]]
    if family.published:
        known = {field.name for field in dataclasses.fields(config_class)} | set(config_class.attribute_map)
        values = {key: values[key] for key in values.keys() & (known | _UNDECLARED_KEYS) - _AUTHORS_KEYS}
    for key in ("auto_map", "attn_implementation", "_attn_implementation"):
        values.pop(key, None)
    try:
        stock = config_class(**values)
    except (StrictDataclassError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"config.json is not a valid {family.name} config: {error}") from error
    if stock.model_type not in (*MASKED_TYPES, GEMMA_TEXT):
        layer_types = getattr(stock, "layer_types", None)
        if set(layer_types) != {"full_attention"} if layer_types else getattr(stock, "sliding_window", None):
            raise UserError(
                "This model has sliding-window attention (sliding_window in config.json), which cannot be combined "
                "with diffusion attention. Use a model with full attention."
            )
    return stock


def stock_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Returns the masked LM class for an encoder's config, and the causal LM class for any other."""
    if config.model_type == GEMMA_TEXT:
        from rl_dlm.models.checkpoints.gemma_text import DiffusionGemmaText

        return DiffusionGemmaText
    masked = config.model_type in MASKED_TYPES
    return (MODEL_FOR_MASKED_LM_MAPPING if masked else MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """Builds the model on the meta device, which gives its names and shapes without memory, also under ZeRO-3."""
    with torch.device("meta"):
        return stock_class(config)(config)
