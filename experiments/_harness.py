"""What the experiments share: their command line, runs in parallel, and means over seeds."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch

from rl_dlm.analysis.runs import elapsed, read_metrics
from rl_dlm.evaluation.intervals import mean_interval
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import Verb
from rl_dlm.training.from_recipe import run
from rl_dlm.training.metrics.usage import step_seconds

Row = dict[str, Any]
FASTEST_DTYPE = f"model.dtype={'bfloat16' if torch.cpu.get_capabilities().get('avx512_bf16') else 'float32'}"


@dataclass(frozen=True)
class Experiment:
    folder: Path
    seeds: Sequence[int]
    workers: int
    keep: bool
    data: Path | None
    arms: Sequence[str]
    results: Path
    """The folder of finished jobs' figures, one small file each."""

    def train(self, verb: Verb, recipe: str, name: str, seed: int, *overrides: str, model: Path | None = None) -> Path:
        """Runs a recipe into the folder `name`, from the run `model` if one is given."""
        folder = self.folder / name
        if not (self.keep and (folder / "final").exists()):
            start = [f"model.name={model / 'final'}"] if model else []
            loaded = load_recipe(recipe, [*start, f"training.output_dir={folder}", f"training.seed={seed}", *overrides])
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "log.txt").open("a" if self.keep else "w") as log, redirect_stderr(log):
                run(loaded, verb, resume=self.keep, overwrite=not self.keep)
            print(f"Finished {folder}", file=sys.stderr)
        return folder

    def evaluate(self, recipe: str, model: Path, seed: int, *overrides: str, sweep: Any = None) -> list[Row]:
        from rl_dlm.evaluation.evaluate import evaluate

        loaded = load_recipe(recipe, [f"model={model / 'final'}", f"training.seed={seed}", *overrides])
        return evaluate(loaded, model / "eval", sweep=sweep)

    def _result(self, function: Callable[..., Any], job: Sequence[Any]) -> Any:
        gc.set_threshold(50_000)  # as the command does
        file = self._file(function, job)
        if not (self.keep and file.exists()):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(function(self, *job), default=str) + "\n")
        return json.loads(file.read_text())

    def _file(self, function: Callable[..., Any], job: Sequence[Any]) -> Path:
        return self.results / f"{'-'.join([function.__name__, *map(str, job)])}.json"

    def finished(self, function: Callable[..., Any], *job: Any) -> Any:
        """Returns a job's result if it has one, and runs nothing."""
        return json.loads(file.read_text()) if (file := self._file(function, job)).exists() else None

    def map(self, function: Callable[..., Any], jobs: Iterable[Sequence[Any]]) -> list[Any]:
        """`function(experiment, *job)` for each job, on one thread each, and as JSON gives it back."""
        os.environ["OMP_NUM_THREADS"] = "1"
        with ProcessPoolExecutor(self.workers, get_context("spawn")) as pool:
            return [future.result() for future in [pool.submit(self._result, function, job) for job in jobs]]

    def summarise(self, summary: Row) -> None:
        text = json.dumps({"seeds": list(self.seeds), **summary}, indent=1)
        (self.folder / "summary.json").write_text(text + "\n")
        print(f"Wrote {self.folder / 'summary.json'}")


def start(
    name: str, description: str | None, seeds: Sequence[int], data: bool = False, arms: Sequence[str] = ()
) -> Experiment:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, nargs="+", default=seeds)
    parser.add_argument("--workers", type=int, default=min(4, os.cpu_count() or 1))
    parser.add_argument("--output", type=Path, default=Path("runs", name))
    parser.add_argument("--keep", action="store_true", help="Reuse the output folder's results, and resume its runs.")
    parser.add_argument("--results", type=Path, help="Where jobs' figures are kept. Default: the output's results/.")
    if arms:
        parser.add_argument("--arms", nargs="+", choices=arms, default=arms)
    if data:
        parser.add_argument(
            "--data", type=Path, help="A folder with GSM8K's train.jsonl and test.jsonl. Default: the hub."
        )
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    optional = getattr(given, "data", None), getattr(given, "arms", ())
    results = (given.results or given.output / "results").absolute()
    return Experiment(given.output.absolute(), given.seeds, given.workers, given.keep, *optional, results)


def over_seeds(results: Sequence[Any]) -> Any:
    """Results of one shape, with each number replaced by its mean, 95% interval and values."""
    first = results[0]
    if isinstance(first, dict):
        return {key: over_seeds([result[key] for result in results]) for key in first}
    if isinstance(first, list):
        return [over_seeds(column) for column in zip(*results, strict=True)]
    if isinstance(first, str) or None in results:
        return first
    return dict(zip(("mean", "low", "high"), mean_interval(results), strict=True)) | {"values": list(results)}


def first_texts(report: Row, count: int = 3) -> list[str]:
    """The first completions of an evaluation, so that nobody picks them."""
    lines = Path(report["generations"]).read_text(encoding="utf-8").split("\n")[:count]
    return [json.loads(line)["completion"] for line in lines]


def pick(row: Row, *keys: str) -> Row:
    return {key: row[key] for key in keys}


def evaluations(run_folder: Path, key: str = "eval/accuracy") -> list[float]:
    return [line[key] for line in read_metrics(run_folder) if key in line]


def best_threshold(curve: list[Row], least_accuracy: float) -> float:
    """Chooses the fastest point that is accurate enough, or else the most accurate."""
    return max(curve, key=lambda row: (round(min(row["accuracy"], least_accuracy), 9), row["tokens_per_pass"]))["value"]


def pace(run_folder: Path) -> Row:
    seconds = [step_seconds(line) for line in read_metrics(run_folder) if line["step"]]
    return {"steps": len(seconds), "step_seconds": median(seconds)}


def training_seconds(run_folder: Path) -> float:
    return max(elapsed(read_metrics(run_folder)).values())
