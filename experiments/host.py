"""Rollouts, updates and memory beside an earlier release's, where the host is the limit. Needs a quiet machine.

Each side is `rl-dlm train` on one thread, in a process of its own. They take turns at a batch. A step is timed from one
call of the reward to the next, and its parts by what the runs log. Operations are counted on the stand-in device.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import median

from experiments._harness import Row
from experiments._shaped import SMALL, write_inputs, write_task
from rl_dlm.analysis.runs import read_metrics

RELEASE, ROOT = "c316e64", Path(__file__).parent.parent
NARROW = {"hidden_size": 16, "intermediate_size": 48, "head_dim": 8, "vocab_size": 128, "num_attention_heads": 2}
NARROW_SDAR, NARROW_LLADA = NARROW | {"num_key_value_heads": 1}, NARROW | {"num_key_value_heads": 2}
# The releases' defaults differ, and both sides must do the same work.
ALIKE = ["sampling.order=random", "sampling.stop_at_eos=false", "training.deepspeed=null"]
ALIKE += ["estimator={name: full_block, shared: true, options: {views: 2, mirrored: true, focus: 0.4}}"]
ONE_GROUP = ["training.prompts_per_step=1", "model.dtype=float32"]
TWO_GROUPS = ["training.prompts_per_step=2", "model.dtype=float32"]  # a GPU's share of a bundled recipe, on eight
SHORT = [*ONE_GROUP, "sampling.max_new_tokens=128"]  # so that attention, too, has little arithmetic
SMOLLM2 = [
    "model={name: HuggingFaceTB/SmolLM2-135M-Instruct, attention: block_causal, block_size: 32, logit_shift: false, "
    "mask_token: 1, dtype: bfloat16}",
    *("sampling.max_new_tokens=128", "sampling.steps_per_block=8", "lora={r: 16}"),
    *("training.prompts_per_step=1", "training.activation_checkpointing=false"),
]
Case = tuple[str, Callable[[Path], list[str]], list[str]]
"""A recipe, what writes its inputs, and overrides."""


def sdar(prompt_tokens: int, *overrides: str) -> Case:
    write = partial(write_inputs, shape="SDAR-8B", sizes=NARROW_SDAR, prompt_tokens=prompt_tokens)
    return "sdar-math", write, ["lora.r=8", *overrides]


def llada(prompt_tokens: int, *overrides: str, sizes: Row = NARROW_LLADA) -> Case:
    write = partial(write_inputs, shape="LLaDA-8B", sizes=sizes, prompt_tokens=prompt_tokens)
    return "llada-gsm8k", write, ["lora.r=8", "estimator.cache=dual", *overrides]


CASES: dict[str, Case] = {
    "sdar": sdar(32, *SHORT),
    "sdar_all_weights": sdar(32, *SHORT, "lora=null"),
    "sdar_long": sdar(128, *TWO_GROUPS, "sampling.max_new_tokens=256"),
    "llada": llada(32, *SHORT),
    "llada_width_256": llada(128, *ONE_GROUP, sizes=SMALL),
    "smollm2": ("sdar-math", write_task, SMOLLM2),
}


def unpack_release(folder: Path) -> Path:
    for source, target in (("rl_dlm", "rl_dlm"), ("rewards", "rl_dlm/rewards"), ("recipes", "rl_dlm/recipes")):
        archive = subprocess.run(["git", "archive", f"{RELEASE}:{source}"], check=True, capture_output=True).stdout
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder / target, filter="data")
    return folder


def sides(folder: Path) -> dict[str, dict[str, str]]:
    """Returns each side's environment."""
    own = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
    return {"release": own | {"PYTHONPATH": str(unpack_release(folder / "release"))}, "now": own}


def wait_for_reward(process: subprocess.Popen[str]) -> None:
    if "graded\n" not in process.stdout:
        raise SystemExit("A run has failed. Its log is in the output folder.")


def next_batch(process: subprocess.Popen[str]) -> float:
    """Lets a run go on to its next call of the reward, and returns the seconds."""
    started = time.perf_counter()
    print(file=process.stdin, flush=True)
    wait_for_reward(process)
    return time.perf_counter() - started


def peak_megabytes(process: subprocess.Popen[str]) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024 // 10**6


def logged_seconds(run: Path) -> dict[str, list[float]]:
    """Reads the seconds of each batch but the first, which also sets kernels and memory up."""
    steps = [line for line in read_metrics(run) if "seconds/update" in line][2:]
    rollout = [step["seconds/rollout"] for step in steps[::2]]
    update = [a["seconds/update"] + b["seconds/update"] for a, b in zip(steps[::2], steps[1::2], strict=True)]
    return {"rollout": rollout, "update": update}


def side_by_side(folder: Path, case: Case, turns: int, overrides: list[str]) -> Row:
    recipe, write, own = case
    settings = [*write(folder / "inputs"), *ALIKE, *own, *overrides, "--overwrite"]
    with ExitStack() as stack:
        processes = {}
        for name, environment in sides(folder.parent).items():
            command = [sys.executable, "-m", "rl_dlm", "train", recipe, *settings]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
            processes[name] = subprocess.Popen(
                [*command, f"training.output_dir={folder / name}"], env=environment, **streams
            )
            stack.callback(processes[name].kill)
            wait_for_reward(processes[name])
        whole = [{name: next_batch(process) for name, process in processes.items()} for _ in range(turns + 1)]
        figures: Row = {"peak_mb": {name: peak_megabytes(process) for name, process in processes.items()}}
    release, now = (logged_seconds(folder / name) | {"step": [turn[name] for turn in whole[1:]]} for name in processes)
    for phase in release:
        speedups = [before / after for before, after in zip(release[phase], now[phase], strict=True)]
        seconds = {"release": median(release[phase]), "now": median(now[phase])}
        figures[phase] = seconds | {"speedup": median(speedups), "range": (min(speedups), max(speedups))}
    return figures


def operations(folder: Path) -> Row:
    counted = {}
    for shape, sizes in (("SDAR-8B", NARROW_SDAR), ("LLaDA-8B", NARROW_LLADA)):
        model = write_inputs(folder / shape, shape, sizes)[0].removeprefix("model=")
        for name, environment in sides(folder.parent).items():
            path = os.pathsep.join([environment.get("PYTHONPATH", ""), str(ROOT / "tests")]).lstrip(os.pathsep)
            command = [sys.executable, "-m", "count_operations", model]
            output = subprocess.check_output(command, env=environment | {"PYTHONPATH": path})
            counted[f"{shape}, {name}"] = json.loads(output)
    return counted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="For both sides, such as model.dtype=float32.")
    parser.add_argument("--only", action="append", choices=[*CASES, "operations"], help="Measures this part again.")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("runs/host"))
    given = parser.parse_args()
    output = given.output.absolute()
    parts = {
        name: partial(side_by_side, output / name, case, given.turns, given.overrides) for name, case in CASES.items()
    }
    parts["operations"] = partial(operations, output / "operations")
    file = output / "summary.json"
    summary = json.loads(file.read_text()) if file.exists() else {}
    for name in given.only or [name for name in parts if name not in summary]:
        summary[name] = parts[name]()
        file.write_text(json.dumps(summary, indent=1) + "\n")
        print(name, json.dumps(summary[name]), flush=True)
