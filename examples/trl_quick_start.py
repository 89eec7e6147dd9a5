"""TRL's GRPO quick start, with other imports, model and data.

python examples/trl_quick_start.py GSAI-ML/LLaDA-8B-Instruct problems.jsonl

Each row has a chat as its `prompt`, and a `solution`.
"""

import sys

from datasets import load_dataset
from trl.rewards import accuracy_reward

from rl_dlm import DiffusionGRPOTrainer as GRPOTrainer

dataset = load_dataset("json", data_files=sys.argv[2], split="train")

trainer = GRPOTrainer(
    model=sys.argv[1],
    reward_funcs=accuracy_reward,
    train_dataset=dataset,
)
trainer.train()
