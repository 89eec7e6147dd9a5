"""Saves a `DiffusionLM`, and loads saved weights back into a live one."""

import copy
import json
import re
from collections.abc import Mapping
from pathlib import Path

import peft
import torch
import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor, nn

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.adapters import load_adapter_weights, read_lora_config
from rl_dlm.models.checkpoints.extra_weights import read_extra_weights, without_extra_weights, write_extra_weights
from rl_dlm.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS, WEIGHTS_INDEX, Checkpoint
from rl_dlm.models.checkpoints.source import (
    AUTHORS_FOLDER,
    BASE_FOLDER,
    MERGED_FOLDER,
    Base,
    Record,
    Source,
    is_adapter,
    write_files,
)
from rl_dlm.models.checkpoints.stored import files_digest, open_tensors, write_tensors
from rl_dlm.models.checkpoints.tokenizer import save_tokenizer
from rl_dlm.models.checkpoints.weights import check_tensors, gathered
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.extra_weights import ExtraWeights
from rl_dlm.models.lora import ADAPTER
from rl_dlm.models.model_card import write_card

SHARD_SIZE = "5GB"
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|token_adapter)")
_ADAPTERS = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")


def record_of(model: DiffusionLM) -> Record:
    """Returns the content of diffusion.json for a full model. An adapter adds its base to this."""
    return Record(spec=model.spec, dtype="bfloat16" if model.dtype == torch.bfloat16 else "float32")


def untied(tensors: Mapping[str, Tensor], backbone: nn.Module) -> dict[str, Tensor]:
    """Drops the repeats of shared parameters, such as a tied head, from a state dict. The first name stays."""
    repeats = dict(backbone.named_parameters(remove_duplicate=False)).keys() - dict(backbone.named_parameters()).keys()
    return {name: tensor for name, tensor in tensors.items() if name not in repeats}


def stock_named(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drops an adapter's tensors from a state dict, and gives the rest the names that they had before peft."""
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items() if not _ADAPTERS.search(name)}


def write_shards(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Writes tensors as one safetensors file or, above `SHARD_SIZE`, as several with an index."""
    split = split_torch_state_dict_into_shards(dict(tensors), max_shard_size=SHARD_SIZE)
    for file, names in split.filename_to_tensors.items():
        write_tensors({name: tensors[name] for name in names}, folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
    # Left by an earlier save, it would be read in place of this one.
    (folder / (WEIGHTS if split.is_sharded else WEIGHTS_INDEX)).unlink(missing_ok=True)


def _in_4bit(model: DiffusionLM) -> bool:
    return getattr(model.backbone, "is_loaded_in_4bit", False)


def _refuse_shards(tensors: Mapping[str, Tensor], model: DiffusionLM) -> None:
    for name, parameter in model.backbone.named_parameters():
        if name in tensors and tensors[name].numel() != getattr(parameter, "ds_numel", parameter.numel()):
            raise UserError(f"{name} is sharded by ZeRO-3. Gather the weights and pass them as `state_dict`.")


def _save_full(model: DiffusionLM, folder: Path, tensors: Mapping[str, Tensor]) -> None:
    if _in_4bit(model):
        raise UserError("A 4-bit model can only be saved as an adapter. Add LoRA, or leave `load_in_4bit` off.")
    _refuse_shards(tensors, model)
    backbone, tensors = model.backbone, stock_named(untied(tensors, model.backbone))
    if isinstance(backbone, peft.PeftModel):
        backbone = backbone.get_base_model()
    # Not save_pretrained: it may restore the authors' names beside a stock config, and it imports DeepSpeed.
    write_shards(tensors, folder)
    config, record = copy.deepcopy(backbone.config), record_of(model)
    config.architectures, config.dtype = [type(backbone).__name__], record.dtype
    config.save_pretrained(folder)
    if model.source:
        write_files(model.source.authors_files, folder / AUTHORS_FOLDER)
    _write_tokenizer_and_record(model, folder, record)


def _save_adapter(model: DiffusionLM, folder: Path, tensors: Mapping[str, Tensor], destination: Path) -> None:
    source = model.source or Source()
    base = source.base
    if base is None:  # No folder holds these base weights, so the adapter's does.
        inside = folder.resolve() / BASE_FOLDER
        inside.mkdir(exist_ok=True)
        _save_full(model, inside, without_extra_weights(model.backbone.state_dict()) | dict(tensors))
        name = str(destination.resolve() / BASE_FOLDER)
        base = Base(name=name, digest=files_digest(Checkpoint(inside).weight_files()))
    elif Path(base.name) == destination.resolve():
        raise UserError(f"{folder} holds this adapter's base model. Save the adapter in another folder.")

    _refuse_shards({name: tensor for name, tensor in tensors.items() if _ADAPTERS.search(name)}, model)
    # peft's own saving asks the hub about the base, and writes a model card of placeholders.
    adapter = peft.get_peft_model_state_dict(model.backbone, state_dict=dict(tensors), save_embedding_layers=False)
    write_tensors(adapter, folder / ADAPTER_WEIGHTS)
    config = model.backbone.peft_config[ADAPTER].to_dict()
    config |= {"base_model_name_or_path": base.name, "revision": base.commit, "inference_mode": True}
    # peft's Auto classes need this, and so they refuse an adapter that they would put on the wrong weights.
    stock_class = type(model.backbone.get_base_model()).__name__
    is_stock = source.is_stock and hasattr(transformers, stock_class)
    mapping = {"base_model_class": stock_class, "parent_library": "transformers"}
    config["auto_mapping"] = mapping if is_stock and not source.merged_adapters else None
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted), encoding="utf-8")

    for index, files in enumerate(source.merged_adapters):
        write_files(files, folder / MERGED_FOLDER / str(index))
    lineage = {
        "base": base.seen_from(destination),
        "merged_adapters": len(source.merged_adapters),
        "load_in_4bit": _in_4bit(model),
    }
    _write_tokenizer_and_record(model, folder, record_of(model).model_copy(update=lineage))
    write_card(folder, model, base, stock_class if is_stock else None)


def _write_tokenizer_and_record(model: DiffusionLM, folder: Path, record: Record) -> None:
    if model.tokenizer is not None:
        save_tokenizer(model.tokenizer, folder)
    record.write(folder)


def save_model(
    model: DiffusionLM,
    folder: str | Path,
    state_dict: Mapping[str, Tensor] | None = None,
    destination: Path | None = None,
) -> None:
    """Writes a PEFT adapter folder if the model has LoRA, else a full model in stock names. Call it on one rank.

    `state_dict` is the backbone's, gathered if ZeRO-3 shards it. With LoRA it need hold only the adapter.
    `destination` is where the folder will be moved to, from which an adapter records the way to its base.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = model.backbone.state_dict() if state_dict is None else state_dict
    if isinstance(model.backbone, peft.PeftModel):
        _save_adapter(model, folder, without_extra_weights(tensors), destination or folder)
    else:
        _save_full(model, folder, without_extra_weights(tensors))
    if model.extra_weights is not None:
        write_extra_weights(model.extra_weights, folder, tensors)


@torch.no_grad()
def load_weights(model: DiffusionLM, folder: str | Path) -> None:
    """Puts what `save_model` wrote back into the same model, in place. Under ZeRO-3, call it on every rank."""
    folder, backbone = Path(folder), model.backbone
    with_lora = isinstance(backbone, peft.PeftModel)
    if is_adapter(folder) != with_lora:
        kinds = ("a full model", "a LoRA adapter")
        raise UserError(f"{folder} does not hold {kinds[with_lora]}. Use the `lora` settings that it was saved with.")
    if isinstance(model.extra_weights, ExtraWeights) and (extra := read_extra_weights(folder)):
        for name, tensor in model.extra_weights.state_dict(keep_vars=True).items():
            with gathered([tensor]):
                tensor.copy_(extra.tensors.get(name, tensor))
    if with_lora:
        saved, live = read_lora_config(folder), backbone.peft_config[ADAPTER]
        for key in ("r", "lora_alpha", "alpha_pattern", "use_rslora", "trainable_token_indices"):
            if getattr(saved, key) != getattr(live, key):
                raise UserError(f"{folder} was saved with LoRA {key} = {getattr(saved, key)}. Use the same value.")
        load_adapter_weights(backbone, folder)
        return
    stored = open_tensors(Checkpoint(folder).weight_files())
    live = without_extra_weights(backbone.state_dict(keep_vars=True))
    shapes = {name: getattr(tensor, "ds_shape", tensor.shape) for name, tensor in live.items()}
    loaded = {id(live[name]) for name in stored.keys() & live.keys()}
    tied = [name for name, tensor in live.items() if id(tensor) in loaded]
    check_tensors({name: tensor.shape for name, tensor in stored.items()}, shapes, folder, optional=tied)
    for name, tensor in stored.items():
        with gathered([live[name]]):
            live[name].copy_(tensor[...])
