"""The FLOPs of `llada-gsm8k` at LLaDA-8B's shape, and how scoring's memory depends on the number of blocks."""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path

from experiments._harness import Row
from experiments._shaped import PROMPT_TOKENS, SMALL, write_inputs
from rl_dlm import load_model
from rl_dlm.analysis.bench.config import BenchConfig
from rl_dlm.analysis.bench.workload import Workload
from rl_dlm.analysis.meter import measure
from rl_dlm.estimators.config import PAIR_OPTIONS
from rl_dlm.models.config import LoraSettings
from rl_dlm.models.lora import add_lora, lora_config
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.training.dry_run.report import dry_run_report

EXACT = ["sampling.cache=exact", "sampling.order=random"]
CHECKPOINTED = ["training.activation_checkpointing=true", "training.positions_per_pass=8192"]


def counted_flops(folder: Path) -> Row:
    """A step's FLOPs by the dry run, as bundled and with the release's settings."""
    settings = write_inputs(folder / "8b", "LLaDA-8B", None)
    settings += ["model.dtype=bfloat16", f"training.output_dir={folder}/dry"]
    variants = {"bundled": [], "checkpointed": CHECKPOINTED, "exact": [*EXACT, *CHECKPOINTED]}
    recipes = {name: load_recipe("llada-gsm8k", [*settings, *more]) for name, more in variants.items()}
    return {name: dry_run_report(recipe, "train")["flops"] for name, recipe in recipes.items()}


def scoring_memory(folder: Path) -> Row:
    """The peak MB of a group's update through the cache, with the canvas cut into 4 blocks and into 16."""
    recipe = load_recipe("llada-gsm8k", write_inputs(folder / "small", "LLaDA-8B", SMALL))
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
    parser.add_argument("--only", action="append", choices=["flops_8b", "scoring_memory_mb"])
    parser.add_argument("--output", type=Path, default=Path("runs/llada-step"))
    given = parser.parse_args()
    output = given.output.absolute()
    parts = {
        "flops_8b": partial(counted_flops, output),
        "scoring_memory_mb": partial(scoring_memory, output),
    }
    summary = {}
    for name in given.only or parts:
        summary[name] = parts[name]()
        (output / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        print(name, json.dumps(summary[name]), flush=True)
