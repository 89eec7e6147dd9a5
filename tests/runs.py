"""Starting runs, and reading what they leave."""

import json
import os
import re
import subprocess
import sys

import torch
from safetensors.torch import load_file

from oracles import PROMPTS, make_model
from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer
from rl_dlm.data.load import load_rows
from rl_dlm.recipe.load import load_recipe
from rl_dlm.training.build import build_algorithm
from rl_dlm.training.from_recipe import run
from rl_dlm.training.record import run_record
from rl_dlm.training.runtime import Runtime
from rl_dlm.training.setup import Rows
from rl_dlm.training.trainer import Trainer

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


def trained_turns(trainer):
    return [turn for turn in trainer._algorithm.batch.turns if turn.is_trained]


def trainer_of(recipe, verb, callbacks=(), model=None):
    rows = Rows(load_rows(recipe.data, "train"), {})
    return Trainer(
        build_algorithm(recipe, verb, rows, Runtime(recipe.model, model)), run_record(recipe, rows), callbacks
    )
