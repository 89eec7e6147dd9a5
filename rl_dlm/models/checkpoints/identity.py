"""Identifies a model by the content of its files, wherever they lie."""

import hashlib
import json
from pathlib import Path
from typing import Any

from rl_dlm.models.checkpoints.extra_weights import SETTINGS_FILE, WEIGHTS_FILE
from rl_dlm.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from rl_dlm.models.checkpoints.load import find_files
from rl_dlm.models.checkpoints.source import RECORD
from rl_dlm.models.checkpoints.stored import files_digest
from rl_dlm.models.config import TINY, ModelConfig

# These keys say where a model lay, or which release saved it.
_INCIDENTAL = {"_name_or_path", "transformers_version", "peft_version", "base_model_name_or_path", "revision", "base"}


def _content(folder: Path, weights: list[Path]) -> list[Any]:
    extra = [path for path in [folder / WEIGHTS_FILE] if path.exists()]
    configs = (
        read_json(folder / name, optional=True) for name in ("config.json", ADAPTER_CONFIG, RECORD, SETTINGS_FILE)
    )
    settings = [{key: config[key] for key in config.keys() - _INCIDENTAL} for config in configs]
    return [files_digest(weights), files_digest(extra), *settings]


def content_id(config: ModelConfig) -> str:
    """Hashes every weight and the configs of a model, or of an adapter with its base, without building the model.

    A hub model's weights are downloaded. Runs store the result, so it must never change.
    """
    if config.name == TINY:
        return TINY
    found = find_files(config)
    parts = [_content(found.full.folder, found.full.weight_files())]
    parts += [_content(adapter, [adapter / ADAPTER_WEIGHTS]) for adapter in found.adapters]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
