"""Makes a `DiffusionLM` of a model that transformers has already loaded."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import PreTrainedModel

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.backbone import skeleton, stock_class, stock_config
from rl_dlm.models.checkpoints.describe import describe
from rl_dlm.models.checkpoints.extra_weights import read_extra_weights
from rl_dlm.models.checkpoints.families import Family, find_family
from rl_dlm.models.checkpoints.layout import split_experts
from rl_dlm.models.checkpoints.load import ModelFiles, find_files, source_of
from rl_dlm.models.checkpoints.save import untied, write_shards
from rl_dlm.models.checkpoints.source import Source
from rl_dlm.models.checkpoints.weights import load_backbone, stock_tensors
from rl_dlm.models.config import ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM

logger = logging.getLogger(__name__)
DECIDED_BY_LOADING = ("revision", "base", "dtype", "device", "load_in_4bit")


def _origin(model: PreTrainedModel) -> ModelFiles | None:
    """Finds the files that the model was loaded from, if there are any."""
    name = model.name_or_path
    revision = None if Path(name).is_dir() else getattr(model.config, "_commit_hash", None)
    with suppress(ValueError):
        return find_files(ModelConfig(name=name, revision=revision))
    return None


def _as_published(model: PreTrainedModel, family: Family) -> dict[str, torch.Tensor]:
    """Returns each tensor once, under the name that the authors' files give it."""
    tensors, parameters = untied(model.state_dict(), model), dict(model.named_parameters())
    if family.second_copy is None:
        return tensors
    second, first = family.second_copy
    return {name.replace(second, first) if name in parameters else name: each for name, each in tensors.items()}


def _as_stock(model: PreTrainedModel, config: dict[str, Any]) -> PreTrainedModel:
    """Returns the model itself if its class is the stock one, and else a stock model with a copy of its weights."""
    stock = stock_config(config)
    if type(model) is stock_class(stock):
        return model
    logger.warning(
        "A %s is copied into a stock %s, and that copy is trained. Pass the model's name to hold it only once.",
        type(model).__name__,
        stock_class(stock).__name__,
    )
    with TemporaryDirectory(prefix="rl-dlm-") as folder:  # the loader reads and checks the authors' layouts from files
        write_shards(_as_published(model, find_family(config)), Path(folder))
        files = sorted(Path(folder).glob("*.safetensors"))
        return load_backbone(files, find_family(config), stock, model.dtype, model.device, load_in_4bit=False)


def _has_the_weights_of(origin: ModelFiles, backbone: PreTrainedModel) -> bool:
    """Compares every tensor with the files, which an adapter could then name as its base."""
    live = backbone.state_dict()
    live |= split_experts(live)
    with suppress(UserError):
        stored = stock_tensors(origin.full.weight_files(), origin.family, skeleton(origin.stock))
        return all(name in live and torch.equal(t[...].to(live[name]), live[name]) for name, t in stored.items())
    return False


def adopt(model: PreTrainedModel, tokenizer: Any, given: dict[str, Any], as_teacher: bool = False) -> DiffusionLM:
    """Wraps a loaded model. `given` holds keys of the `model` section, which win over the files that it came from."""
    if decided := [key for key in DECIDED_BY_LOADING if key in given]:
        raise UserError(f"The model is already loaded, so `{decided[0]}` can do nothing. Remove it, or pass a name.")
    if model.dtype not in (torch.float32, torch.bfloat16):
        raise UserError(f"The model is in {model.dtype}. Load it in torch.bfloat16 or torch.float32.")
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise UserError("This model is already sharded by ZeRO-3. Pass its name.")
    settings = ModelConfig(name=model.name_or_path or type(model).__name__, **given)
    origin, config = _origin(model), model.config.to_dict()
    if as_teacher and origin:  # the student's tokenizer would hide another vocabulary
        tokenizer = origin.tokenizer() or tokenizer
    if (tokenizer := tokenizer or (origin and origin.tokenizer())) is None:
        raise UserError(f"No tokenizer was found for {settings.name}. Pass one as processing_class.")
    backbone = _as_stock(model, config)
    if origin:
        spec = origin._replace(stock=backbone.config).spec(settings, tokenizer, as_teacher)
    else:
        spec = describe(
            settings, None, None, config, find_family(config), tokenizer, backbone.config.vocab_size, as_teacher
        )
    source = source_of(origin, backbone) if origin else Source()
    if origin and (origin.adapters or not _has_the_weights_of(origin, backbone)):
        source = replace(source, base=None, merged_adapters=())
    adopted = DiffusionLM(backbone, tokenizer, spec, source)
    adopted.set_extra_weights(origin and read_extra_weights(origin.named.folder))
    return adopted.eval()
