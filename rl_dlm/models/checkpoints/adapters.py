"""Loads a saved LoRA adapter into a backbone."""

import warnings
from pathlib import Path

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from transformers import PreTrainedModel

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.backbone import GEMMA_TEXT
from rl_dlm.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from rl_dlm.models.checkpoints.stored import open_tensors
from rl_dlm.models.checkpoints.weights import check_tensors, gathered
from rl_dlm.models.lora import ADAPTER, wrap
from rl_dlm.models.lora_forward import freeze_beside
from rl_dlm.models.merging import base_weight, lora_layers, rounded

# Warn when the error from rounding a merged weight is over this fraction of the update, in norm.
_ROUNDING_TOLERANCE = 0.5


def read_lora_config(folder: Path) -> peft.LoraConfig:
    """Reads an adapter folder's PEFT config, and refuses any adapter but LoRA."""
    content = read_json(folder / ADAPTER_CONFIG)
    if content.get("peft_type") != "LORA":
        raise UserError(f"{folder} is a {content.get('peft_type')} adapter. Only LoRA adapters can be loaded.")
    return peft.LoraConfig.from_peft_type(**content | {"task_type": None, "base_model_name_or_path": None})


def load_adapter_weights(model: peft.PeftModel, folder: Path) -> None:
    """Copies a saved adapter's tensors into the model's own adapter, after checking their names and shapes."""
    tensors = {name: tensor[...] for name, tensor in open_tensors([folder / ADAPTER_WEIGHTS]).items()}
    with gathered(parameter for parameter in model.parameters() if parameter.requires_grad):
        expected = peft.get_peft_model_state_dict(model, state_dict=model.state_dict(), save_embedding_layers=False)
        # peft may add frozen copies of the embeddings, which the base already has.
        tensors = {name: t for name, t in tensors.items() if name in expected or not name.endswith("base_layer.weight")}
        found, wanted = ({name: tensor.shape for name, tensor in side.items()} for side in (tensors, expected))
        check_tensors(found, wanted, folder)
        peft.set_peft_model_state_dict(model, tensors)


def _freeze(layer: LoraLayer) -> None:
    if layer.lora_variant or layer.lora_bias[ADAPTER]:
        raise UserError("Only plain LoRA adapters load on a 4-bit base. Set `load_in_4bit` to false.")
    down, up = layer.lora_A[ADAPTER].weight.data, layer.lora_B[ADAPTER].weight.data * layer.scaling[ADAPTER]
    freeze_beside(layer.get_base_layer(), down, up)


@torch.no_grad()
def merge_adapter(backbone: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Merges the adapter saved in `folder` into the backbone, and returns the backbone with trainable weights.

    Warns if bfloat16 is too coarse for the update.
    """
    config, stored = read_lora_config(folder), open_tensors([folder / ADAPTER_WEIGHTS])
    if backbone.config.model_type == GEMMA_TEXT and any(".encoder." in name or ".decoder." in name for name in stored):
        raise UserError(
            f"{folder} adapts DiffusionGemma's encoder and decoder apart. They share their tensors, so it cannot be "
            "merged. Run it unmerged with peft, or train an adapter here, which serves both."
        )
    config.inference_mode = False
    with torch.random.fork_rng(devices=[]):  # Initial values that are overwritten must not move the caller's seed.
        model = wrap(backbone, config)
    load_adapter_weights(model, folder)
    error = size = 0.0
    for index, layer in enumerate(lora_layers(model)):
        weight = base_weight(layer)
        if hasattr(weight, "quant_state"):
            _freeze(layer)
            continue
        with gathered(layer.get_base_layer().parameters()):
            if weight.dtype == torch.float32:
                layer.merge()
                continue
            base, weight.data = weight.data, weight.data.float()
            layer.merge()
            exact = weight.data
            size += (exact - base).square().sum().item()
            weight.data = base.copy_(rounded(exact, base.dtype, index))
            error += (base - exact).square().sum().item()
        vars(layer.get_base_layer()).pop("forward", None)  # it has no update to take any more
    if error > _ROUNDING_TOLERANCE**2 * size:
        warnings.warn(
            f"The adapter {folder} changes the weights by less than bfloat16 can hold. Merging keeps the update only "
            f"on average, under rounding noise of {(error / size) ** 0.5:.0%} of its size. To keep all of it, use "
            "dtype float32 (`rl-dlm export --dtype float32`), or share the adapter folder itself.",
            stacklevel=2,
        )
    for wrapper in [module for module in model.modules() if isinstance(module, ModulesToSaveWrapper)]:
        wrapper.original_module = wrapper.modules_to_save[ADAPTER]
    backbone = model.unload()
    for parameter in backbone.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return backbone
