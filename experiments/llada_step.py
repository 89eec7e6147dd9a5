"""The wall clock of `llada-gsm8k` on a small model of LLaDA's build, beside the first release. Needs a quiet machine.

Each side is `rl-dlm train` in a process of its own. They take turns at a batch, timed from one call of the reward to
the next, so that nothing is outside the timer. It also counts the FLOPs at LLaDA-8B's shape, and measures how
scoring's memory depends on the number of blocks.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from experiments._harness import Row
from rl_dlm import load_model
from rl_dlm.analysis.bench.config import BenchConfig
from rl_dlm.analysis.bench.workload import Workload
from rl_dlm.analysis.meter import measure
from rl_dlm.estimators.config import PAIR_OPTIONS
from rl_dlm.models.checkpoints.backbone import stock_config
from rl_dlm.models.checkpoints.shapes import SHAPES
from rl_dlm.models.config import LoraSettings
from rl_dlm.models.lora import add_lora, lora_config
from rl_dlm.models.tiny import MASK, tiny_tokenizer
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.training.dry_run.report import dry_run_report

RELEASE, PROMPT_TOKENS = "ae7e6fa", 128
# The MLP, and the head with this vocabulary, take the shares of the weights that they have in LLaDA-8B.
SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "vocab_size": 1536}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
EXACT = ["sampling.cache=exact", "sampling.order=random"]
CHECKPOINTED = ["training.activation_checkpointing=true", "training.positions_per_pass=8192"]
REWARD = """
import os, sys

def take_turns(completions, **_):
    os.write(1, b"graded\\n")
    sys.stdin.readline()
    return [index**0.5 for index in range(len(completions))]
"""


def write_inputs(folder: Path, sizes: Row | None) -> list[str]:
    """Writes a model of these sizes, or only LLaDA-8B's config, and the data. Returns the overrides that name them."""
    tokenizer, config = tiny_tokenizer(), stock_config(SHAPES["LLaDA-8B"][0] | (sizes or {}))
    torch.manual_seed(0)
    for each in (tokenizer, AutoModelForCausalLM.from_config(config) if sizes else config):
        each.save_pretrained(folder)
    prompts = np.random.default_rng(0).integers(10, size=(32, PROMPT_TOKENS))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": "".join(map(str, p))}) + "\n" for p in prompts))
    (folder / "reward.py").write_text(REWARD)
    return [
        f"model={{name: '{folder}', attention: bidirectional, logit_shift: false, mask_token: '{MASK}'}}",
        f"data={{train: '{folder}/rows.jsonl'}}",
        f"rewards=[{{name: '{folder}/reward.py:take_turns', timeout: 3600}}]",
        "training.eval_steps=null",
    ]


def unpack_release(folder: Path) -> Path:
    for source, target in (("rl_dlm", "rl_dlm"), ("rewards", "rl_dlm/rewards"), ("recipes", "rl_dlm/recipes")):
        archive = subprocess.run(["git", "archive", f"{RELEASE}:{source}"], check=True, capture_output=True).stdout
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder / target, filter="data")
    return folder


def next_batch(process: subprocess.Popen[str]) -> float:
    """Lets a run go on to its next call of the reward, and returns the seconds."""
    started = time.perf_counter()
    print(file=process.stdin, flush=True)
    wait_for_reward(process)
    return time.perf_counter() - started


def wait_for_reward(process: subprocess.Popen[str]) -> None:
    if "graded\n" not in process.stdout:
        raise SystemExit("A run has failed. Its log is in the output folder.")


def wall_clock(folder: Path, turns: int, overrides: list[str]) -> Row:
    settings = [*write_inputs(folder / "small", SMALL), "model.dtype=float32", "training.prompts_per_step=1"]
    settings += ["sampling.stop_at_eos=false", *overrides]
    # `python -m` imports from the working folder first.
    sides = {"release": unpack_release(folder / "release"), "now": folder}
    with ExitStack() as stack:
        processes = {}
        for port, (name, place) in enumerate(sides.items(), 29510):
            command = [sys.executable, "-m", "rl_dlm", "train", "llada-gsm8k", *settings, "--overwrite"]
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[name] = subprocess.Popen(
                [*command, f"training.output_dir={folder}/run-{name}"],
                cwd=place,
                env=os.environ | {"MASTER_PORT": str(port)},
                stderr=stack.enter_context((folder / f"{name}.log").open("w")),
                **streams,
            )
            stack.callback(processes[name].kill)
            wait_for_reward(processes[name])
        seconds = [{name: next_batch(process) for name, process in processes.items()} for _ in range(turns)]
    speedups = [turn["release"] / turn["now"] for turn in seconds]
    return {"seconds_a_batch": seconds, "speedup": median(speedups), "speedup_range": (min(speedups), max(speedups))}


def counted_flops(folder: Path) -> Row:
    """A step's FLOPs by the dry run, as bundled and with the release's settings."""
    settings = [*write_inputs(folder / "8b", None), "model.dtype=bfloat16", f"training.output_dir={folder}/dry"]
    variants = {"bundled": [], "checkpointed": CHECKPOINTED, "exact": [*EXACT, *CHECKPOINTED]}
    recipes = {name: load_recipe("llada-gsm8k", [*settings, *more]) for name, more in variants.items()}
    return {name: dry_run_report(recipe, "train")["flops"] for name, recipe in recipes.items()}


def scoring_memory(folder: Path) -> Row:
    """The peak MB of a group's update through the cache, with the canvas cut into 4 blocks and into 16."""
    recipe = load_recipe("llada-gsm8k", write_inputs(folder / "small", SMALL))
    model = load_model(**recipe.model.model_dump())
    add_lora(model, lora_config(model, LoraSettings()))
    # Random completions have no uncertainty to focus on.
    estimator = resolve(recipe, "train").estimator.model_copy(update={"options": PAIR_OPTIONS | {"focus": 0}})
    sizes = {"prompts": 1, "group_size": 8, "prompt_tokens": PROMPT_TOKENS, "new_tokens": 256, "steps_per_block": 16}
    peaks = {}
    for limit, blocks in product((2048, 4096, 8192), (4, 16)):
        settings = {"model": "", "dtype": "float32", "lora_rank": 16, "repeats": 1, "positions_per_pass": limit}
        work = Workload(model, BenchConfig(**sizes, **settings, block_size=256 // blocks), estimator)
        (reading,) = measure(model, {"scoring": partial(work.score, work.texts)}, 1).values()
        peaks[f"{limit} positions a pass, {blocks} blocks"] = reading.peak_memory_mb
    return peaks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="For both sides of the wall clock, such as lora.r=8.")
    parser.add_argument("--only", action="append", choices=["flops_8b", "wall_clock", "scoring_memory_mb"])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/llada-step"))
    given = parser.parse_args()
    output = given.output.absolute()
    parts = {
        "flops_8b": partial(counted_flops, output),
        "wall_clock": partial(wall_clock, output, given.turns, given.overrides),
        "scoring_memory_mb": partial(scoring_memory, output),
    }
    summary = {}
    for name in given.only or parts:
        summary[name] = parts[name]()
        (output / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        print(name, json.dumps(summary[name]), flush=True)
