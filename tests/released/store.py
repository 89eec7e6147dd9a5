"""Stores small runs with a released rl-dlm, and its public surface, for test_released.py to hold later code against.

With the release installed, from the root of this checkout:

    PYTHONPATH=tests python tests/released/store.py tests/released/COMMIT.tar.xz [RUN ...]

Name only the runs whose files differ from the last release's.
"""

import inspect
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import typer
import yaml

import rl_dlm
from oracles import make_model
from rl_dlm.cli.main import app
from rl_dlm.recipe.load import bundled_names, load_recipe

ROOT = "@ROOT@"
"""Stands for the folder in the stored files."""
REWARDS = """
def digits(completions, **_):
    return [sum(map(int, text)) / 10 for text in completions]
"""
RECIPE = {
    "model": {"name": "causal", "attention": "block_causal", "block_size": 4},
    "lora": {"r": 2},
    "data": {"train": "rows.csv", "eval": "rows.csv", "max_eval_rows": 3},
    "rewards": ["rewards.py:digits"],
    "sampling": {"max_new_tokens": 10, "steps_per_block": 2},
    "objective": {"group_size": 3, "updates_per_batch": 2, "kl_weight": 0.1},
    "training": {
        "prompts_per_step": 3,
        "learning_rate": 0.01,
        "lr_scheduler_type": "linear",
        "weight_decay": 0.1,
        "max_steps": 4,
        "save_steps": 1,
        "extra": {"adam_epsilon": 1e-4},  # or Adam would blow rounding noise in a zero gradient up to a full step
    },
}
ZERO = {"zero_optimization": {"stage": 2}}
ADAM = {"optimizer": {"type": "AdamW", "params": {"torch_adam": True, "lr": "auto", "eps": "auto"}}}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}}
DEEPSPEED_FILES = {
    "adam": ZERO | ADAM,
    "warmup": ZERO | ADAM | WARMUP,
    "zero3": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}},
}
BIDIRECTIONAL = "model.attention=bidirectional"
EULER = "sampling={max_new_tokens: 10, sde: {solver: euler, passes: 4}}"
ENCODER = "objective={name: autoencoder, registers: 2, latent_width: 4, encoder_width: 4, encoder_layers: 1}"
LATENT = "sampling.latent.prior_steps=2"
# Each RL run's first checkpoint falls between two updates on one batch.
RUNS = {
    "lora": ["train", "training.gradient_accumulation_steps=2"],
    "bidirectional": ["train", BIDIRECTIONAL, "sampling.cache=dual", "estimator.cache=dual"],
    "ahead": ["train", "training.batches_ahead=1", "estimator=trajectory", "objective.top_entropy_quantile=0.5"],
    "full": ["train", "lora=null"],
    "dropout": ["sft", "objective=null", "lora.dropout=0.3"],
    "multi-block": ["train", "sampling={max_new_tokens: 10, threshold: 0.3, multi_block: {}}", "estimator=trajectory"],
    "dsl": ["sft", BIDIRECTIONAL, "objective={name: dsl, code_width: 8, new_learning_rate: 0.05}", EULER],
    "euler": ["train", "model=./dsl/final", EULER, "estimator=trajectory"],
    "encoder": ["sft", BIDIRECTIONAL, ENCODER],
    "prior": ["sft", "model=./encoder/final", "lora=null", "objective={name: latent_prior, width: 4}", LATENT],
    "latent": ["train", "model=./prior/final", LATENT],
    "deepspeed-adam": ["train", "training.deepspeed=adam.json"],
    "deepspeed-warmup": ["train", "training.deepspeed=warmup.json", "training.warmup_steps=3"],
    "two-ddp": ["train", "--processes=2"],
    "two-ahead": ["train", "training.batches_ahead=1", "--processes=2"],
    "two-zero2": ["train", "training.deepspeed=zero2", "--processes=2"],
    "two-zero3": ["train", "training.deepspeed=zero3.json", "--processes=2"],
}


SCRIPT = """
import sys
from peft import LoraConfig
from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer
from digit_rewards import digits

loading = {"attention": "block_causal", "block_size": 4}
args = DiffusionGRPOConfig(
    sys.argv[1], max_steps=4, save_steps=1, logging_steps=2, prompts_per_step=3, learning_rate=0.01, adam_epsilon=1e-4,
    num_generations=3, num_iterations=2, max_completion_length=10, reward_weights=[2, 1], model_init_kwargs=loading,
)
rows = [{"prompt": "31415926535"[:length]} for length in range(1, 8)]
rewards = [digits, lambda completions, **_: list(map(len, completions))]
trainer = DiffusionGRPOTrainer("causal", rewards, args, rows, rows[:3], peft_config=LoraConfig(r=2))
trainer.train(resume_from_checkpoint=True)
"""


def dotted_keys(tree, prefix=""):
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, dict) and key not in ("options", "extra", "columns") and prefix + key != "eval.sampling":
            yield from dotted_keys(value, f"{prefix}{key}.")


def public_surface():
    """The commands' flags, the arguments of the public names, the bundled recipes and their keys."""
    commands = typer.main.get_command(app).commands
    arguments = {name: inspect.signature(getattr(rl_dlm, name)).parameters.values() for name in rl_dlm.__all__}
    return {
        "flags": sorted(f"{verb} {flag}" for verb, each in commands.items() for p in each.params for flag in p.opts),
        "arguments": sorted(
            f"{name}({p.name})" if p.kind is p.KEYWORD_ONLY else f"{name}({p.name} at {place})"
            for name, parameters in arguments.items()
            for place, p in enumerate(parameters)
        ),
        "recipes": bundled_names(),
        "keys": sorted({key for name in bundled_names() for key in dotted_keys(load_recipe(name).resolved())}),
    }


def replace_in_text_files(folder, old, new):
    for path in (*folder.rglob("*.json"), *folder.rglob("*.yaml")):
        path.write_text(path.read_text().replace(old, new))


def store(folder, names):
    model = make_model()
    model.backbone.save_pretrained(folder / "causal")
    model.tokenizer.save_pretrained(folder / "causal")
    rows = [f"{'31415926535'[: 1 + i % 9]},{'2718281828'[: 2 + i % 7]}" for i in range(11)]
    (folder / "rows.csv").write_text("\n".join(["prompt,completion", *rows]))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    for name, content in DEEPSPEED_FILES.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "digit_rewards.py").write_text(REWARDS)
    (folder / "script.py").write_text(SCRIPT)
    for name in [*names, "script"]:
        verb, *settings = RUNS.get(name, [None])
        recipe = ["-m", "rl_dlm", verb, "recipe.yaml", f"training.output_dir={name}", *settings]
        command = [sys.executable, *(recipe if verb else ["script.py", name])]
        subprocess.run(command, cwd=folder, check=True)
        for later in (folder / name).glob("checkpoint-[234]"):
            shutil.rmtree(later)
    for script in folder.rglob("zero_to_fp32.py"):  # DeepSpeed's own code, which a resume does not read
        script.unlink()
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    (folder / "public.json").write_text(json.dumps(public_surface(), indent=1))
    replace_in_text_files(folder, str(folder), ROOT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        store(Path(scratch).resolve(), sys.argv[2:] or RUNS)
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            archive.add(scratch, ".")
