"""Starting runs, and reading what they leave."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import torch
from safetensors.torch import load_file

from oracles import PROMPTS, make_model
from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer, Rollout
from rl_dlm.data.load import load_rows
from rl_dlm.episodes.episode import Episode, Turn
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.load import load_recipe
from rl_dlm.training.build import build_algorithm
from rl_dlm.training.from_recipe import run
from rl_dlm.training.record import run_record
from rl_dlm.training.rl.credit import give_advantages
from rl_dlm.training.runtime import Runtime
from rl_dlm.training.setup import Rows
from rl_dlm.training.trainer import Trainer

SGD = {"extra": {"optim": "sgd"}, "learning_rate": 1.0, "max_grad_norm": 0}
"""Settings under which an update is the gradient itself."""
COMMAND = [sys.executable, "-m", "rl_dlm"]


def train(workshop, folder, *overrides, verb="train", **flags):
    overrides = [f"training.output_dir={folder}", *["objective=null"] * (verb == "sft"), *overrides]
    return run(load_recipe(workshop / "recipe.yaml", overrides), verb, **flags)


def digits(completions, **_):
    return [sum(map(int, text)) / 10 for text in completions]


def trainer_for(
    folder,
    model=None,
    reward=digits,
    peft_config=None,
    objective=(),
    sampling=(),
    callbacks=None,
    held_out=False,
    **settings,
):
    settings = {"max_steps": 1, "prompts_per_step": 3, "learning_rate": 0.01} | settings
    objective, sampling = {"group_size": 4, **dict(objective)}, {"max_new_tokens": 8, **dict(sampling)}
    args = DiffusionGRPOConfig(output_dir=folder, sampling=sampling, objective=objective, **settings)
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    return DiffusionGRPOTrainer(
        model or make_model(),
        reward,
        args,
        rows,
        rows if held_out else None,
        callbacks=callbacks,
        peft_config=peft_config,
    )


def start(*arguments, env=None, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=os.environ | (env or {}), **streams, **options)


def finish(process, code=0):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == code, errors
    return output, errors


def faulty(workshop, step, fault):
    options = f"options: {{step: {step}, fault: {fault}}}"
    return f"rewards=[{workshop}/rewards.py:digits, {{name: '{workshop}/rewards.py:faulty', {options}}}]"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def metrics(folder):
    """Without the timings, rates and memory, which differ from run to run."""
    logged = lines(folder / "metrics.jsonl")
    return [{key: v for key, v in line.items() if not re.search("second|peak_memory", key)} for line in logged]


def weights(folder):
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same_run(folder, expected):
    torch.testing.assert_close(weights(folder / "final"), weights(expected / "final"), atol=0, rtol=0)
    assert metrics(folder) == metrics(expected)
    assert lines(folder / "samples.jsonl") == lines(expected / "samples.jsonl")


def update_of(trainer):
    """Trains, and returns how the trained weights have moved."""
    trained = [each for each in trainer.policy.backbone.parameters() if each.requires_grad]
    before = torch.nn.utils.parameters_to_vector(trained).detach()
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trained).detach() - before


def episodes_of(trainer):
    return [episode for group in trainer._algorithm.batch.groups for episode in group]


def batch_advantages(rewards, objective):
    """The advantages that a run gives one-token completions with these [groups, group_size] rewards."""

    def episode(reward):
        rollout = Rollout([1], [1], "1", False, [1], [0], [0.0], 1, 1, 1)
        return Episode({"prompt": "1"}, (0, 0, 0), [Turn(rollout)], reward=None if np.isnan(reward) else reward)

    groups = [list(map(episode, group)) for group in rewards]
    give_advantages(groups, rewards, Recipe(model="tiny", data={"task": "sudoku"}, objective=objective))
    return np.array([[each.advantage for each in group] for group in groups])


def trained_turns(trainer):
    return [turn for turn in trainer._algorithm.batch.turns if turn.is_trained]


def trainer_of(recipe, verb, callbacks=(), model=None):
    rows = Rows(load_rows(recipe.data, "train"), {})
    return Trainer(
        build_algorithm(recipe, verb, rows, Runtime(recipe.model, model)), run_record(recipe, rows), callbacks
    )
