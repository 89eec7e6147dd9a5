"""The paper's comparison at full size: full_block against random_block, with LLaDA-8B-Instruct on five tasks.

It needs GPUs. Overrides go to every run, and a run that was interrupted resumes.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from experiments._harness import evaluations, over_seeds
from rl_dlm.cli.common import print_table

TASKS = ("gsm8k", "math", "countdown", "sudoku", "code")
ESTIMATORS = ("full_block", "random_block")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--processes", default="1")
    parser.add_argument("--output", type=Path, default=Path("runs/paper"))
    given = parser.parse_intermixed_args()

    def accuracies(task: str, estimator: str, seed: int) -> list[float]:
        folder = given.output / f"{task}-{estimator}-{seed}"
        settings = [
            f"estimator={estimator}",
            "sampling.cache=exact",
            f"training.seed={seed}",
            f"training.output_dir={folder}",
            *given.overrides,
        ]
        command = [sys.executable, "-m", "rl_dlm", "train", f"llada-{task}", "--resume", "--processes", given.processes]
        if code := subprocess.run([*command, *settings], check=False).returncode:
            sys.exit(code)
        return evaluations(folder)

    summary = {}
    for task in given.tasks:
        curves = [{name: accuracies(task, name, seed) for name in ESTIMATORS} for seed in given.seeds]
        results = [{"base": each["full_block"][0]} | {name: each[name][-1] for name in ESTIMATORS} for each in curves]
        summary[task] = over_seeds([r | {"difference": r["full_block"] - r["random_block"]} for r in results])
        (given.output / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    columns = ("base", *ESTIMATORS, "difference")
    print_table(
        ["task", *columns], ([task, *(f"{row[c]['mean']:.1%}" for c in columns)] for task, row in summary.items())
    )


if __name__ == "__main__":
    main()
