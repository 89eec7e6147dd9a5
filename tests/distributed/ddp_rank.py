"""One rank of a test in test_processes.py: trains from Python, and records what it sends and how DDP is set."""

import json
import pickle
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer
from rl_dlm.distributed import ranks
from rl_dlm.training.rl.policy_gradient import PolicyGradient


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


def scored_with_one_flat_group(model, folder):
    """Only one rank's group has a gradient. Returns the completions that this rank scores in each update."""
    scored = []

    def reward(prompts, **_):
        return [index**2 * (prompt == "31") for index, prompt in enumerate(prompts)]

    settings = {"sampling": {"max_new_tokens": 8, "stop_at_eos": False}, "prompts_per_step": 2, "max_steps": 2}
    args = DiffusionGRPOConfig(output_dir=folder, objective={"group_size": 4, "updates_per_batch": 2}, **settings)
    loss = PolicyGradient.loss
    with patch.object(PolicyGradient, "loss", lambda self, turns: scored.append(len(turns)) or loss(self, turns)):
        DiffusionGRPOTrainer(model, reward, args, [{"prompt": "31"}, {"prompt": "415"}]).train()
    return scored


def main(model, folder):
    sent, gather = Counter(), dist.all_gather_object

    def counting(values, value):
        sent[length] += len(pickle.dumps(value))
        gather(values, value)

    dist.all_gather_object = counting
    for length in (10, 200):
        args = DiffusionGRPOConfig(
            output_dir=folder / str(length),
            max_steps=2,
            save_steps=1,
            prompts_per_step=2,
            sampling={"max_new_tokens": length, "stop_at_eos": False, "steps_per_block": 1},
            objective={"group_size": 4, "updates_per_batch": 2},
            extra={"ddp_timeout": 777, "ddp_bucket_cap_mb": 3, "ddp_find_unused_parameters": True},
        )
        trainer = DiffusionGRPOTrainer(model, first_token, args, [{"prompt": "31"}, {"prompt": "415"}])
        trainer.train()
    dist.all_gather_object = gather
    scored = scored_with_one_flat_group(model, folder / "flat")
    ddp = trainer._backend.wrapped
    seen = {
        "timeout": dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds(),
        "bucket_mb": ddp.bucket_bytes_cap / 2**20,
        "finds_unused": ddp.find_unused_parameters,
        "bytes": sent,
        "scored": scored,
    }
    (folder / f"rank{ranks.rank()}.json").write_text(json.dumps(seen))
    ranks.leave()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
