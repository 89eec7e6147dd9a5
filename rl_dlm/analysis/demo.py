"""The whole loop at toy scale, through the same recipes and code as any other run."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rl_dlm.errors import UserError
from rl_dlm.recipe.load import BUNDLED, load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.recipe.tree import path_override
from rl_dlm.runs.layout import MARKER
from rl_dlm.secrets import redacted
from rl_dlm.training.from_recipe import run


def run_demo(folder: Path, seed: int, overwrite: bool, overrides: Sequence[str] = ()) -> dict[str, Any]:
    names = ("summary.json", "recipe.yaml", "warm-start", "rl")
    used = [name for name in names if (folder / name).exists()]
    if used and not (folder / "warm-start" / MARKER).exists():
        raise UserError(f"{folder} holds {used[0]}, but no demo. Choose another --output-dir.")
    if used and not overwrite:
        raise UserError(f"{folder} is in use. Pass --overwrite to replace its demo, or choose another --output-dir.")
    settings = [path_override("model.name", folder / "warm-start/final"), f"training.seed={seed}", *overrides]
    # The saved copy keeps the bundled output folder, so that running it again does not meet this run.
    saved = load_recipe(BUNDLED / "sudoku-tiny.yaml", settings)
    recipe = load_recipe(BUNDLED / "sudoku-tiny.yaml", [*settings, path_override("training.output_dir", folder / "rl")])
    resolve(recipe, "train")

    print("1/2  Warm start: supervised training of a tiny model on 4x4 Sudoku", file=sys.stderr)
    place = path_override("training.output_dir", folder / "warm-start")
    run(load_recipe(BUNDLED / "sudoku-tiny-sft.yaml", [place, f"training.seed={seed}"]), "sft", overwrite=overwrite)
    text = yaml.safe_dump(
        redacted(saved.model_dump(mode="json", exclude_unset=True)), sort_keys=False, allow_unicode=True
    )
    (folder / "recipe.yaml").write_text(text, encoding="utf-8")
    print("2/2  GRPO with LoRA", file=sys.stderr)
    rl = run(recipe, "train", overwrite=overwrite)

    from rl_dlm.analysis.plots import plot_runs
    from rl_dlm.analysis.runs import read_metrics

    first, *_, last = (line for line in read_metrics(rl) if "eval/accuracy" in line)
    summary = {"before": first["eval/accuracy"], "after": last["eval/accuracy"], "n": last["eval/rows"], "seed": seed}
    plot_runs([rl], folder / "learning-curve.png")
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    return summary
