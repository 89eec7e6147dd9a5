"""Starts or resumes several runs, one after another, in the same processes. That saves importing torch for each."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from rl_dlm.distributed import ranks
from rl_dlm.distributed.launch import LAUNCH_FOLDER
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.recipe.load import load_recipe
from rl_dlm.training.from_recipe import run
from runs import finish


def continue_runs(processes, runs):
    """Each run is a recipe's path, its overrides, and perhaps a checkpoint to fork."""
    command = [sys.executable, __file__, json.dumps(runs, default=str)]
    with TemporaryDirectory() as folder:
        shared = {"WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        shared |= os.environ | {LAUNCH_FOLDER: folder}
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]
        workers = [subprocess.Popen(command, env=shared | place) for place in places]
        try:
            for worker in workers:
                finish(worker)
        finally:
            for worker in workers:
                worker.kill()


if __name__ == "__main__":
    gc.set_threshold(50_000)  # as the command does
    for recipe, *overrides in json.loads(sys.argv[1]):
        forked = overrides.pop() if "=" not in overrides[-1] else None
        loaded = load_recipe(recipe, overrides)
        run(
            loaded, "train" if isinstance(loaded.objective, ObjectiveConfig) else "sft", resume=True, resume_from=forked
        )
    ranks.leave()
    assert (
        not [path for path in Path("/proc/self/task").glob("*/comm") if "gloo" in path.read_text()]
        or "deepspeed" in sys.modules
    )
