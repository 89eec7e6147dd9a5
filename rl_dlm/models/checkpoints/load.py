"""Loads a `DiffusionLM` from a hub id, a model folder or an adapter folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.adapters import merge_adapter, stored_vocab_size
from rl_dlm.models.checkpoints.backbone import stock_config
from rl_dlm.models.checkpoints.describe import describe
from rl_dlm.models.checkpoints.extra_weights import read_extra_weights
from rl_dlm.models.checkpoints.families import Config, Family, find_family
from rl_dlm.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, locate, read_json
from rl_dlm.models.checkpoints.source import (
    AUTHORS_FOLDER,
    MERGED_FOLDER,
    Base,
    Record,
    Source,
    find_base,
    is_adapter,
    read_record,
)
from rl_dlm.models.checkpoints.stored import files_digest
from rl_dlm.models.checkpoints.tokenizer import has_tokenizer, load_tokenizer
from rl_dlm.models.checkpoints.weights import load_backbone, unused_tensors
from rl_dlm.models.config import TINY, ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.fingerprint import tensors_digest
from rl_dlm.models.spec import Attention, BlockOrigin, DiffusionSpec
from rl_dlm.section import validated


def choose_device(name: str | torch.device | None) -> torch.device:
    """Returns the named device, if it exists. The default is this process's GPU, or the CPU if there is none."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(str(name))
    except RuntimeError as error:
        raise UserError(f"`device`: {name!r} is not a torch device. Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type or index >= torch.accelerator.device_count():
        raise UserError(f"`device`: this machine has no {device.type}:{index}. Leave it unset, or use cpu.")
    return torch.device(device.type, index)


def choose_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """Returns the named dtype. `auto` is bfloat16 on CUDA and float32 elsewhere."""
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return getattr(torch, name) if isinstance(name, str) else name


def load_model(
    name: str | Path,
    *,
    revision: str | None = None,
    base: str | Path | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device | None = None,
    attention: Attention | None = None,
    block_size: int | None = None,
    block_origin: BlockOrigin | None = None,
    logit_shift: bool | None = None,
    mask_token: str | int | None = None,
    stop_tokens: Sequence[str | int] | None = None,
    load_in_4bit: bool | None = None,
) -> DiffusionLM:
    """Loads a hub id, a model folder or an adapter folder, in eval mode and with trainable weights.

    The keywords are the keys of a recipe's `model` section; what is left out comes from the checkpoint's files.
    An adapter is merged into its base. No code from the checkpoint is run.
    """
    values = {
        "name": str(name),
        "revision": revision,
        "base": base and str(base),
        "dtype": str(dtype).removeprefix("torch."),
        "device": None if device is None else str(device),
        "attention": attention,
        "block_size": block_size,
        "block_origin": block_origin,
        "logit_shift": logit_shift,
        "mask_token": mask_token,
        "stop_tokens": stop_tokens,
        "load_in_4bit": load_in_4bit,
    }
    return load_section(validated(ModelConfig, values))


class ModelFiles(NamedTuple):
    """What a model's small files say, before any of its weights are read."""

    named: Checkpoint
    full: Checkpoint
    """The same as `named`, or an adapter's base."""
    adapters: list[Path]
    record: Record | None
    config: Config
    family: Family
    stock: PreTrainedConfig

    @property
    def tokenizer_folder(self) -> Path:
        return self.named.folder if has_tokenizer(self.named.folder) else self.full.folder

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Loads the tokenizer. A model that was saved without one works on ids."""
        folder = self.tokenizer_folder
        return load_tokenizer(folder, self.stock) if has_tokenizer(folder) or not self.record else None

    def spec(
        self, settings: ModelConfig, tokenizer: PreTrainedTokenizerBase | None, as_teacher: bool = False
    ) -> DiffusionSpec:
        saved = self.record.spec if self.record else None
        vocab_size = next(filter(None, map(stored_vocab_size, reversed(self.adapters))), self.stock.vocab_size)
        return describe(settings, saved, self.full.folder, self.config, self.family, tokenizer, vocab_size, as_teacher)

    def in_4bit(self, settings: ModelConfig) -> bool:
        saved = bool(self.record and self.record.load_in_4bit)
        return saved if settings.load_in_4bit is None else settings.load_in_4bit


def find_files(settings: ModelConfig, check_base: bool = True) -> ModelFiles:
    """Finds a model and reads its config. `check_base` compares an adapter's base weights, which may download them."""
    if settings.name == TINY and not Path(TINY).is_dir():
        raise UserError("The model `tiny` is made by `rl-dlm sft`. Name the `final` folder of that run.")
    named = locate(settings.name, settings.revision)
    record = read_record(named.folder)
    if is_adapter(named.folder):
        full = find_base(named.folder, settings.base, check_weights=check_base)
        earlier = range(record.merged_adapters if record else 0)
        adapters = [*(named.folder / MERGED_FOLDER / str(index) for index in earlier), named.folder]
        record = record or read_record(full.folder)
    elif settings.base:
        raise UserError(f"`base` applies to an adapter, but {settings.name} is a full model. Remove it.")
    else:
        full, adapters = named, []
    config = read_json(full.folder / "config.json")
    return ModelFiles(named, full, adapters, record, config, find_family(config), stock_config(config))


def source_of(found: ModelFiles, backbone: PreTrainedModel) -> Source:
    """Records that the backbone has the weights of these files."""
    full, name = found.full, found.full.hub_id or str(found.full.folder)
    authors = full if found.family.published else Checkpoint(full.folder / AUTHORS_FOLDER)
    # The authors' config does not describe a model to which an adapter has added tokens, or a head of its own.
    described = stock_config(found.config)
    fits = all(
        getattr(backbone.config, key) == getattr(described, key) for key in ("vocab_size", "tie_word_embeddings")
    )
    return Source(
        base=Base(name=name, commit=full.commit, digest=files_digest(full.weight_files())),
        merged_adapters=tuple(
            {name: (adapter / name).read_bytes() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
            for adapter in found.adapters
        ),
        in_authors_layout=found.family.published,
        authors_files=authors.small_files() | unused_tensors(full.weight_files(), found.family) if fits else {},
        folders=(found.named.folder, full.folder),
        loaded_digest=tensors_digest(backbone.parameters()),
    )


def load_section(settings: ModelConfig, as_teacher: bool = False) -> DiffusionLM:
    """Loads the model of a recipe's `model` or `teacher` section."""
    device, found = choose_device(settings.device), find_files(settings)
    named, full, adapters, family = found.named, found.full, found.adapters, found.family
    tokenizer = found.tokenizer()
    spec = found.spec(settings, tokenizer, as_teacher)

    files, dtype = full.weight_files(), choose_dtype(settings.dtype, device)
    backbone = load_backbone(files, family, found.stock, dtype, device, found.in_4bit(settings))
    backbone.name_or_path = backbone.config.name_or_path = full.hub_id or str(full.folder)
    for adapter in adapters:
        backbone = merge_adapter(backbone, adapter)

    model = DiffusionLM(backbone, tokenizer, spec, source_of(found, backbone))
    model.set_extra_weights(read_extra_weights(named.folder) or read_extra_weights(full.folder, files))
    return model.eval()
