"""A GPU image may have none of these libraries, and they take seconds to import."""

import subprocess
import sys

import pytest

OPTIONAL = ["datasets", "deepspeed", "diffusers", "math_verify", "trl"]
PROGRAM = """
import sys
if {absent}:
    sys.modules.update(dict.fromkeys({optional}))
import rl_dlm.analysis.bench.measurements, rl_dlm.estimators.likelihood, rl_dlm.trl.trainer
from rl_dlm.cli.main import app
for verb, *settings in (["sft", "objective=null"], ["train"], ["train", "training.max_steps=2", "--resume"]):
    common = ["training.max_steps=1", f"training.output_dir={folder}/{{verb}}"]
    app([verb, "{recipe}", *common, *settings], standalone_mode=False)
print([name for name in {optional} if sys.modules.get(name)])
"""


@pytest.mark.processes
@pytest.mark.parametrize("absent", [False, True])
def test_training_on_local_files_imports_no_optional_library(workshop, tmp_path, absent):
    program = PROGRAM.format(absent=absent, optional=OPTIONAL, folder=tmp_path, recipe=workshop / "recipe.yaml")
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.stdout.splitlines()[-1:] == ["[]"], result.stderr
    assert (tmp_path / "train/checkpoint-2").is_dir()
