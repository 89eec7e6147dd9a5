"""Loads weight files into a stock model: checks all names and shapes, then reads one tensor at a time."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.backbone import skeleton
from rl_dlm.models.checkpoints.extra_weights import PUBLISHED_PREFIXES
from rl_dlm.models.checkpoints.families import Family
from rl_dlm.models.checkpoints.files import UNUSED_WEIGHTS, no_progress_bars
from rl_dlm.models.checkpoints.layout import split_experts, stock_names
from rl_dlm.models.checkpoints.stored import StoredExperts, open_tensors

# Buffers that older releases saved, and BERT's next-sentence head.
_UNUSED = re.compile(r"(rotary_emb\.inv_freq|position_ids|\.attn\.(masked_)?bias)$|(^|\.)(pooler|seq_relationship)\.")


def gathered(parameters: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """Returns a context in which parameters that ZeRO-3 has sharded are whole and writable. Every rank must enter."""
    sharded = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not sharded:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded, modifier_rank=0)


def refuse_misfits(where: Path, problems: Mapping[str, Sequence[str]]) -> None:
    """Raises an error if any problem, such as "missing", lists a tensor."""
    parts = [
        f"{len(names)} {problem}: {', '.join(names[:2])}{', ...' if len(names) > 2 else ''}"
        for problem, names in problems.items()
        if names
    ]
    if parts:
        raise UserError(
            f"The tensors in {where} do not fit the model ({'; '.join(parts)}). "
            "Check that the weights are complete and that the config belongs to them."
        )


def check_tensors(
    found: Mapping[str, Sequence[int]],
    expected: Mapping[str, Sequence[int]],
    where: Path,
    optional: Collection[str] = (),
) -> None:
    """Raises an error that lists any missing, unexpected or misshapen tensors. Both maps go from name to shape."""
    problems = {
        "missing": [name for name in expected if name not in found and name not in optional],
        "unexpected": [name for name in found if name not in expected],
        "of the wrong shape": [
            f"{name} is {list(shape)}, not {list(expected[name])}"
            for name, shape in found.items()
            if name in expected and tuple(shape) != tuple(expected[name])
        ],
    }
    refuse_misfits(where, problems)


def _check_second_copy(stored: Mapping[str, Any], family: Family) -> None:
    if family.second_copy is None:
        return
    second, first = family.second_copy
    for name in (name for name in stored if name.startswith(second)):
        original = first + name.removeprefix(second)
        if original not in stored or not torch.equal(stored[name][...], stored[original][...]):
            raise UserError(
                f"{name} differs from {original}, but here one network serves as both. Use a tied checkpoint."
            )


def unused_tensors(files: Sequence[Path], family: Family) -> dict[str, bytes]:
    """Returns the tensors that are not loaded, as a file that is kept with the authors' others for an export."""
    if family.unused is None:
        return {}
    copies = family.second_copy[:1] if family.second_copy else ()
    stored = open_tensors(files).items()
    kept = {name: t[...] for name, t in stored if name.startswith(family.unused) and not name.startswith(copies)}
    return {UNUSED_WEIGHTS: save(kept)}


def stock_tensors(
    files: Sequence[Path], family: Family, model: PreTrainedModel, *, mapped: bool = False
) -> dict[str, Any]:
    """Returns the files' tensors, unread, under stock names, after checking them against `model`, a skeleton.

    transformers only warns of a missing tensor, and under ZeRO-3 does not notice an unexpected one.
    """
    expected = model.state_dict()
    tensors: dict[str, Any] = {}
    stored = open_tensors(files, mapped=mapped)
    _check_second_copy(stored, family)
    for stored_name, tensor in stored.items():
        if stored_name.startswith((*PUBLISHED_PREFIXES, *filter(None, [family.unused]))):
            continue
        for name, rows in stock_names(stored_name, family, model.config).items():
            name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
            if f"{model.base_model_prefix}.{name}" in expected:
                name = f"{model.base_model_prefix}.{name}"
            if name in expected or not _UNUSED.search(name):
                tensors[name] = replace(tensor, rows=rows)
    if any(".experts.0." in name for name in tensors):
        expected = split_experts(expected)
    tensors |= {name: torch.empty(tensor.shape) for name, tensor in expected.items() if not tensor.numel()}
    for copy, original in model.all_tied_weights_keys.items():
        if copy in tensors and original not in tensors:
            tensors[original] = tensors.pop(copy)
    found, wanted = ({name: tensor.shape for name, tensor in side.items()} for side in (tensors, expected))
    check_tensors(found, wanted, files[0].parent, optional=model.all_tied_weights_keys)
    return tensors


def _stack_experts(tensors: dict[str, Any], model: PreTrainedModel) -> None:
    """Replaces each layer's expert matrices in `tensors` by one `StoredExperts`.

    transformers would read ahead of its own stacking, and so hold many experts twice.
    """
    for name, stacked in model.state_dict().items():
        if name not in tensors and name not in model.all_tied_weights_keys:
            matrices = [tensors.pop(matrix) for matrix in split_experts({name: stacked})]
            tensors[name] = StoredExperts(matrices, stacked.shape)


def _nf4(dtype: torch.dtype) -> BitsAndBytesConfig:
    if not find_spec("bitsandbytes"):
        raise UserError("`load_in_4bit` needs bitsandbytes: in your clone, run pip install '.[4bit]'")
    if is_deepspeed_zero3_enabled():
        raise UserError("ZeRO-3 cannot shard a 4-bit model. Use ZeRO-2, or leave `load_in_4bit` off.")
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def load_backbone(
    files: Sequence[Path],
    family: Family,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    device: torch.device,
    load_in_4bit: bool,
) -> PreTrainedModel:
    """Builds the stock model for `config` with the weights in `files`. Under ZeRO-3, each rank keeps its shard."""
    sharded = is_deepspeed_zero3_enabled()
    model = skeleton(config)
    tensors = stock_tensors(files, family, model, mapped=sharded)
    if sharded:  # Rank 0 reads each tensor from the mapped files and scatters it; the others need only shapes.
        place = "cpu" if torch.distributed.get_rank() == 0 else "meta"
        tensors = {name: tensor[...].to(place) for name, tensor in tensors.items()}
    else:
        _stack_experts(tensors, model)
    with no_progress_bars():
        backbone = type(model).from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            device_map=None if sharded else {"": device},
            quantization_config=_nf4(dtype) if load_in_4bit else None,
            generation_config=GenerationConfig(),
            use_kernels=False,
        )
    for module in backbone.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Otherwise bitsandbytes repacks the weight at the first sampling pass, into a form with no backward.
            module.support_avx512bf16_for_cpu = False
    return backbone
