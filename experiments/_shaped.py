"""Writes what a bundled recipe needs to run on a published model's build: random weights, prompts and a reward."""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from experiments._harness import Row
from rl_dlm.models.checkpoints.backbone import stock_config
from rl_dlm.models.checkpoints.shapes import SHAPES
from rl_dlm.models.tiny import MASK, tiny_tokenizer

PROMPT_TOKENS = 128
# The MLP, and the head with this vocabulary, take the shares of the weights that they have in LLaDA-8B.
SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "vocab_size": 1536}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
REWARD = """
import os, sys

def take_turns(completions, **_):
    os.write(1, b"graded\\n")
    sys.stdin.readline()
    return [index**0.5 for index in range(len(completions))]
"""


def write_task(folder: Path, prompt_tokens: int = PROMPT_TOKENS) -> list[str]:
    """Writes the data, and a reward that waits for a line of input. Returns the overrides that name them."""
    folder.mkdir(parents=True, exist_ok=True)
    prompts = np.random.default_rng(0).integers(10, size=(32, prompt_tokens))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": "".join(map(str, p))}) + "\n" for p in prompts))
    (folder / "reward.py").write_text(REWARD)
    return [
        f"data={{train: '{folder}/rows.jsonl'}}",
        f"rewards=[{{name: '{folder}/reward.py:take_turns', timeout: 3600}}]",
        "training.eval_steps=null",
    ]


def write_inputs(folder: Path, shape: str, sizes: Row | None, prompt_tokens: int = PROMPT_TOKENS) -> list[str]:
    """Writes a task, and a model of these sizes or only the shape's config. Returns the overrides that name them."""
    (values, spec), tokenizer = SHAPES[shape], tiny_tokenizer()
    config = stock_config(values | (sizes or {}))
    torch.manual_seed(0)
    for each in (tokenizer, AutoModelForCausalLM.from_config(config) if sizes else config):
        each.save_pretrained(folder)
    model = {"name": str(folder), "attention": spec.attention, "block_size": spec.block_size}
    return [
        f"model={json.dumps(model | {'logit_shift': False, 'mask_token': MASK})}",
        *write_task(folder, prompt_tokens),
    ]
