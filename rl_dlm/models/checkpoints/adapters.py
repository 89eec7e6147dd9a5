"""Has peft load a saved LoRA adapter into a backbone, and merges it."""

import dataclasses
import re
import warnings
from pathlib import Path

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedModel

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.backbone import GEMMA_TEXT
from rl_dlm.models.checkpoints.extra_weights import without_extra_weights
from rl_dlm.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from rl_dlm.models.checkpoints.stored import open_tensors
from rl_dlm.models.checkpoints.weights import gathered, refuse_misfits
from rl_dlm.models.lora import ADAPTER, wrap
from rl_dlm.models.lora_forward import freeze_beside
from rl_dlm.models.merging import base_weight, lora_layers, plain_layers, rounded

# An adapter with one of these options is more than a change of the base's weights.
_UNMERGEABLE = {"alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config"}
# These initial values change the base by chance, or by data that the adapter's folder lacks.
_UNREPEATABLE = ("pissa_niter", "corda", "astra", "lora_ga")
_EMBEDDINGS = re.compile(r"\.(embed_tokens|wte|word_embeddings|tok_embeddings)\.(.*\.)?weight$")


def read_lora_config(folder: Path) -> peft.LoraConfig:
    """Reads an adapter folder's PEFT config, and refuses any adapter but a LoRA that can be merged."""
    content = read_json(folder / ADAPTER_CONFIG)
    if content.get("peft_type") != "LORA":
        raise UserError(f"{folder} is a {content.get('peft_type')} adapter. Only LoRA adapters can be loaded.")
    if (init := str(content.get("init_lora_weights"))).startswith(_UNREPEATABLE):
        raise UserError(
            f"The adapter {folder} has init_lora_weights={init!r}, which changed its base in a way that cannot be "
            "repeated. Save it with peft's path_initial_model_for_weight_conversion, or save the merged model."
        )
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    for key in filter(content.get, content):
        if key in _UNMERGEABLE:
            raise UserError(f"The adapter {folder} sets {key}, so it cannot be merged. Use one without that option.")
        if key not in known:
            raise UserError(f"The adapter {folder} sets {key}, which peft {peft.__version__} lacks. Upgrade peft.")
    # peft refuses dropout on stacked experts, and merging has no use for it.
    ours = {"task_type": None, "base_model_name_or_path": None, "inference_mode": False, "lora_dropout": 0.0}
    return peft.LoraConfig(**{key: content[key] for key in content.keys() & known} | ours)


def stored_vocab_size(folder: Path) -> int | None:
    """Counts the rows of the embeddings that peft saved with an adapter, as it does once tokens have been added."""
    stored = open_tensors([folder / ADAPTER_WEIGHTS])
    return next((tensor.shape[0] for name, tensor in stored.items() if _EMBEDDINGS.search(name)), None)


def load_adapter_weights(model: peft.PeftModel, folder: Path) -> None:
    """Loads a saved adapter's tensors into the model. peft would pass over one that is missing or unexpected."""
    tensors = {name: tensor[...] for name, tensor in open_tensors([folder / ADAPTER_WEIGHTS]).items()}
    written = {name: each for name, each in model.named_parameters() if each.requires_grad or name in tensors}
    written = without_extra_weights(written)
    with gathered(written.values()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*to a meta parameter")  # in a dry run
        try:
            result = peft.set_peft_model_state_dict(model, tensors)
        except (KeyError, RuntimeError) as error:
            cause = [" ".join(line.split()) for line in str(error).splitlines()][-1]
            refuse_misfits(folder, {"missing or of the wrong shape": [cause]})
    missing = [name for name in result.missing_keys if name in written and name not in tensors]
    # peft saves what it trains of resized embeddings twice, and reads one copy.
    twice = tuple(f"{name}." for name, each in model.named_modules() if isinstance(each, AuxiliaryTrainingWrapper))
    unexpected = [name for name in result.unexpected_keys if not name.startswith(twice)]
    refuse_misfits(folder, {"missing": missing, "unexpected": unexpected})


def _resize(backbone: PreTrainedModel, folder: Path) -> None:
    """Gives the backbone as many tokens as the adapter's embeddings have."""
    if (size := stored_vocab_size(folder)) in (None, backbone.config.vocab_size):
        return
    head = next(name for name, module in backbone.named_modules() if module is backbone.get_output_embeddings())
    has_head = any(
        f".{head}." in name and name.endswith("weight") and ".lora_" not in name
        for name in open_tensors([folder / ADAPTER_WEIGHTS])
    )
    if size > backbone.config.vocab_size and not (has_head or backbone.config.tie_word_embeddings):
        raise UserError(
            f"The adapter {folder} adds tokens, but lacks their rows of {head}, which would be random. "
            "Merge it where it was trained, and load the merged model."
        )
    backbone.resize_token_embeddings(size, mean_resizing=False)


def _merge_layer(layer: LoraLayer, index: int) -> None:
    """Merges in float32, and rounds as a run's rollouts do. A 4-bit weight keeps the update beside it."""
    weight = base_weight(layer)
    if hasattr(weight, "quant_state"):
        if layer.lora_variant or layer.lora_bias[ADAPTER]:
            raise UserError("Only plain LoRA adapters load on a 4-bit base. Set `load_in_4bit` to false.")
        down, up = layer.lora_A[ADAPTER].weight.data, layer.lora_B[ADAPTER].weight.data * layer.scaling[ADAPTER]
        freeze_beside(layer.get_base_layer(), down, up)
        layer.merged_adapters.append(ADAPTER)
        return
    with gathered(layer.get_base_layer().parameters()):
        base, weight.data = weight.data, weight.data.float()
        layer.merge()
        weight.data = base.copy_(rounded(weight.data, base.dtype, index))


def _untie(backbone: PreTrainedModel) -> None:
    """Records that the head has a matrix of its own. A bias that a masked LM had tied with it is copied."""
    for copy, original in backbone.all_tied_weights_keys.items():
        if (shared := backbone.get_parameter(copy)) is backbone.get_parameter(original):
            module, _, name = copy.rpartition(".")
            with gathered([shared]):
                setattr(backbone.get_submodule(module), name, nn.Parameter(shared.detach().clone()))
    backbone.config.tie_word_embeddings, backbone.all_tied_weights_keys = False, {}


@torch.no_grad()
def merge_adapter(backbone: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Merges the adapter saved in `folder` into the backbone, and returns the backbone with trainable weights."""
    config, stored = read_lora_config(folder), open_tensors([folder / ADAPTER_WEIGHTS])
    if backbone.config.model_type == GEMMA_TEXT and any(".encoder." in name or ".decoder." in name for name in stored):
        raise UserError(
            f"{folder} adapts DiffusionGemma's encoder and decoder apart. They share their tensors, so it cannot be "
            "merged. Run it unmerged with peft, or train an adapter here, which serves both."
        )
    if (device := backbone.device).type == "meta":
        config.init_lora_weights = True  # PiSSA and its like would decompose weights that a dry run lacks
    # Initial values that are overwritten must not move the caller's seed.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        _resize(backbone, folder)
        model = wrap(backbone, config)
    load_adapter_weights(model, folder)
    for index, layer in enumerate(lora_layers(model)):
        _merge_layer(layer, index)
    # That leaves trained token rows and whole modules. peft warns of each layer that is merged already.
    ends = nn.ModuleList(
        [] if plain_layers(model) else [backbone.get_input_embeddings(), backbone.get_output_embeddings()]
    )
    with gathered(ends.parameters()), warnings.catch_warnings(action="ignore"):
        backbone = model.merge_and_unload()
    if backbone.get_input_embeddings().weight is not backbone.get_output_embeddings().weight:
        _untie(backbone)
    for parameter in backbone.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return backbone
