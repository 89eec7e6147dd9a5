"""Loads a checkpoint's tokenizer without running remote code."""

from pathlib import Path

import transformers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.files import read_json


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model"))


def declared_ids(folder: Path) -> dict[str, int]:
    """Returns the ids that tokenizer_config.json gives to added tokens."""
    added = read_json(folder / "tokenizer_config.json", optional=True).get("added_tokens_decoder", {})
    return {token["content"]: int(token_id) for token_id, token in added.items()}


def load_tokenizer(folder: Path, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    """Loads the folder's tokenizer with a stock class, also where its files name a remote one."""
    if not has_tokenizer(folder):
        raise UserError(f"{folder} has no tokenizer. Copy tokenizer.json, or vocab.json and merges.txt, into it.")
    named = read_json(folder / "tokenizer_config.json", optional=True).get("tokenizer_class")
    complete = (folder / "tokenizer.json").exists()
    options: dict[str, object] = {}
    if complete and (named or config.model_type.startswith("qwen")):
        # The file describes the whole pipeline, which a model's own tokenizer class would partly rebuild.
        loader = transformers.PreTrainedTokenizerFast
    elif config.model_type.startswith("qwen"):  # Dream's and SDAR's remote classes are copies of Qwen2's.
        loader = transformers.Qwen2Tokenizer
    elif named is None or hasattr(transformers, named):
        loader, options = AutoTokenizer, {"config": config, "trust_remote_code": False}
    else:
        raise UserError(f"The tokenizer in {folder} needs the remote class {named}. Add its tokenizer.json.")
    try:
        tokenizer = loader.from_pretrained(folder, **options)
    except Exception as error:  # The tokenizers library raises bare Exceptions for a damaged file.
        raise UserError(f"Cannot read the tokenizer in {folder} ({error}). Copy or download it again.") from error
    tokenizer.init_kwargs.pop("auto_map", None)
    tokenizer.clean_up_tokenization_spaces = False  # Graders must see the text as it was generated.
    if not complete:
        for token, token_id in declared_ids(folder).items():
            if tokenizer.convert_tokens_to_ids(token) != token_id:
                raise UserError(
                    f"The tokenizer files in {folder} disagree: {token} should have id {token_id}, but follows the "
                    f"vocabulary as {tokenizer.convert_tokens_to_ids(token)}. Copy or download them again."
                )
    return tokenizer


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Writes the tokenizer's files. A failed write raises OSError."""
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if type(error) is not Exception:  # The tokenizers library reports a full disk as a bare one.
            raise
        raise OSError(str(error)) from error
