"""Converts tensors and their names between the authors' layout and the stock class's."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from rl_dlm.models.checkpoints.families import Family

_QKV = ("q_proj", "k_proj", "v_proj")


def _rename(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:
        start = "^" if old.startswith("^") else r"(?<![^.])"
        name = re.sub(rf"{start}{re.escape(old.lstrip('^'))}(?![^.])", new.lstrip("^"), name)
    return name


def stock_names(name: str, family: Family, config: PreTrainedConfig) -> dict[str, slice | None]:
    """Maps a stored tensor's name to the stock tensors that it holds, each with its rows (None for all of them)."""
    name = _rename(name, family.renames)
    if not family.fused_qkv or f".{family.fused_qkv}." not in name:
        return {name: None}
    query, key = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    slices = (slice(0, query), slice(query, query + key), slice(query + key, None))
    return {name.replace(family.fused_qkv, projection): rows for projection, rows in zip(_QKV, slices, strict=True)}


def split_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Splits stacked experts into three matrices for each expert, as published files hold them.

    Stock classes stack a layer's experts in two tensors, `gate_up_proj` and `down_proj`.
    """
    split = {}
    for name, tensor in tensors.items():
        experts, _, leaf = name.rpartition(".")
        if not experts.endswith(".experts"):
            split[name] = tensor
            continue
        projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for expert, stacked in enumerate(tensor.unbind()):
            for projection, matrix in zip(projections, stacked.chunk(len(projections)), strict=True):
                split[f"{experts}.{expert}.{projection}.weight"] = matrix
    return split


def to_authors(tensors: Mapping[str, Tensor], family: Family, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Converts a stock state dict to the layout that the authors' code builds from `config`."""
    tensors = dict(tensors) if family.stacked_experts else split_experts(tensors)
    if config.get("num_shared_experts") is None:  # The stock class then has a shared expert of width 0.
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    if family.fused_qkv:
        for name in [name for name in tensors if ".q_proj." in name]:
            qkv = [tensors.pop(name.replace("q_proj", projection)) for projection in _QKV]
            tensors[name.replace("q_proj", family.fused_qkv)] = torch.cat(qkv)
    backwards = [(stock, authors) for authors, stock in reversed(family.renames)]
    return {_rename(name, backwards): tensor for name, tensor in tensors.items()}
