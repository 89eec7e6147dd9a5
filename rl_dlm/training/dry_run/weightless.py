"""Builds a recipe's model on the meta device, with its own tokenizer and spec, and refuses what loading it would."""

import os
from pathlib import Path

import torch
from pydantic import Field

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.adapters import merge_adapter
from rl_dlm.models.checkpoints.backbone import skeleton, stock_config
from rl_dlm.models.checkpoints.extra_weights import PUBLISHED_PREFIXES, read_extra_weights
from rl_dlm.models.checkpoints.families import find_family
from rl_dlm.models.checkpoints.files import WEIGHTS_INDEX, Checkpoint, read_json
from rl_dlm.models.checkpoints.load import ModelFiles, choose_device, choose_dtype, find_files
from rl_dlm.models.checkpoints.shapes import SHAPES
from rl_dlm.models.checkpoints.source import Record, find_base
from rl_dlm.models.checkpoints.tokenizer import has_tokenizer
from rl_dlm.models.checkpoints.weights import _nf4, stock_tensors
from rl_dlm.models.config import ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.tiny import tiny_tokenizer

# The hub ids that can be sized without the hub.
KNOWN_SHAPES = {
    "GSAI-ML/LLaDA-8B-Instruct": "LLaDA-8B",
    "GSAI-ML/LLaDA-8B-Base": "LLaDA-8B",
    "JetLM/SDAR-8B-Chat": "SDAR-8B",
    "Qwen/Qwen3-14B": "Qwen3-14B",
}


class Unavailable(UserError):
    """A file is not at hand here, though it may be where the run starts."""


class Weightless(ModelConfig):
    """A `model` section whose weights are neither downloaded nor read."""

    shapes_suffice: bool = Field(False, exclude=True)
    """Whether a config alone, or a known shape, will do. The model then gets a tokenizer that is not its own."""
    not_checked: list[str] = Field([], exclude=True)
    """What `load` could not check."""

    @property
    def planned_dtype(self) -> torch.dtype:
        """The dtype that the run will load. Unless a device is named, that is taken to be a GPU."""
        device = torch.device("cuda") if self.device in (None, "auto") else choose_device(self.device)
        return choose_dtype(self.dtype, device)

    def load(self, as_teacher: bool = False) -> DiffusionLM:
        found = self._find()
        files = self._weight_files(found)
        if files or has_tokenizer(found.tokenizer_folder):
            tokenizer = found.tokenizer()
            spec = found.spec(self, tokenizer, as_teacher)
        elif self.shapes_suffice:
            tokenizer = tiny_tokenizer()
            spec = found.spec(self.model_copy(update={"mask_token": None, "stop_tokens": None}), tokenizer, as_teacher)
        else:
            raise Unavailable(f"{self.name} has no tokenizer.")
        backbone = skeleton(found.stock).to(self.planned_dtype)
        if files:
            stock_tensors(files, found.family, backbone)
        if found.in_4bit(self):
            backbone.is_loaded_in_4bit = _nf4(self.planned_dtype).load_in_4bit
        for adapter in found.adapters:
            backbone = merge_adapter(backbone, adapter)
        model = DiffusionLM(backbone, tokenizer, spec)
        model.set_extra_weights(read_extra_weights(found.named.folder) or read_extra_weights(found.full.folder, files))
        return model.eval()

    def _find(self) -> ModelFiles:
        try:
            return find_files(self, check_base=False)
        except UserError as error:
            if Path(self.name).expanduser().exists() or not isinstance(error.__cause__, OSError):
                raise
            if not (self.shapes_suffice and self.name in KNOWN_SHAPES):
                raise Unavailable(str(error)) from error
            self.not_checked.append(f"The model's files: {error}")
        config, spec = SHAPES[KNOWN_SHAPES[self.name]]
        nowhere, record = Checkpoint(Path(os.devnull), self.name), Record(spec=spec, dtype="bfloat16")
        return ModelFiles(nowhere, nowhere, [], record, config, find_family(config), stock_config(config))

    def _weight_files(self, found: ModelFiles) -> list[Path]:
        """Returns the weight files if they are on this machine, after checking that they are an adapter's base."""
        full = found.full
        index = read_json(full.folder / WEIGHTS_INDEX, optional=True).get("weight_map", {})
        present = {path.name for pattern in ("*.safetensors", "*.bin") for path in full.folder.glob(pattern)}
        if present and (not full.hub_id or present >= set(index.values())):
            return (find_base(found.named.folder, self.base) if found.adapters else full).weight_files()
        if any(name.startswith(PUBLISHED_PREFIXES) for name in index):
            raise Unavailable(f"{self.name} keeps a method's weights among its own, which are not on this machine.")
        cause = "they are not downloaded" if full.hub_id else f"{full.folder} has none, and the run will need them"
        self.not_checked.append(f"The weights: {cause}.")
        return []
