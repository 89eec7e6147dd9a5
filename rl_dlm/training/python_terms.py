"""Rewords errors for a Python caller, who has arguments where the command line has flags and recipe keys."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rl_dlm.data.config import PromptConfig
from rl_dlm.errors import Interrupted, UserError
from rl_dlm.models.config import ModelConfig
from rl_dlm.training.config import DiffusionGRPOConfig

_MODEL_KEYS = "|".join(ModelConfig.model_fields.keys() - {"name"})
_TERMS = {
    "--resume": "resume_from_checkpoint=True",
    "--overwrite": "overwrite=True",
    r"data\.train or data\.task": "train_dataset",
    r"data\.eval": "eval_dataset",
    "a `lora` section": "a peft_config",
    "under `rewards`": "in reward_funcs",
    r"model\.name": "model",
    rf"model\.({_MODEL_KEYS}) in a recipe": "in model_init_kwargs",
    rf"model\.({_MODEL_KEYS})": r"model_init_kwargs.\1",
    rf"training\.({'|'.join(DiffusionGRPOConfig.model_fields)})": r"\1",
    rf"data\.({'|'.join(PromptConfig.model_fields)})": r"\1",
}


@contextmanager
def in_python_terms() -> Iterator[None]:
    try:
        yield
    except (UserError, Interrupted) as error:
        message = str(error)
        for pattern, term in _TERMS.items():
            message = re.sub(rf"(?<![^\s(]){pattern}(?![\w/])", term, message)
        error.args = (message,)
        raise
