import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from runs import lines, metrics, weights


@pytest.mark.processes
def test_a_method_from_outside_trains_resumes_and_is_checked_with_no_edit_to_the_core(workshop, tmp_path):
    def command(name, *more):
        settings = [
            "sampling={max_new_tokens: 6, bias: {deviation: 0.5}}",
            "estimator=trajectory",
            "objective.kl_weight=0",
        ]
        settings += ["training.max_steps=24", "training.save_steps=100", "objective.group_size=6", "lora=null"]
        model, folder = f"model.name={workshop}/bidirectional", f"training.output_dir={tmp_path / name}"
        return ["train", str(workshop / "recipe.yaml"), model, folder, *settings, *more]

    commands = [
        command("unbroken"),
        command("resumed", "training.max_steps=3"),  # between two updates on one batch
        command("resumed", "--resume"),
        command("refused", "sampling.bias.deviaton=1"),
        command("refused", "sampling.order=random"),
    ]
    script = Path(__file__).with_name("toy_method.py")
    done = subprocess.run([sys.executable, script, json.dumps(commands)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr

    gaps = json.loads(done.stdout.splitlines()[-1])
    assert len(gaps) > 200 and max(gaps) < 1e-4
    rewards = [line["reward"] for line in metrics(tmp_path / "unbroken") if "reward" in line]
    assert np.mean(rewards[-3:]) > 1.5 * np.mean(rewards[:3])
    torch.testing.assert_close(
        weights(tmp_path / "resumed/final"), weights(tmp_path / "unbroken/final"), atol=0, rtol=0
    )
    assert lines(tmp_path / "resumed/samples.jsonl")[-1] == lines(tmp_path / "unbroken/samples.jsonl")[-1]
    assert yaml.safe_load((tmp_path / "resumed/recipe.yaml").read_text())["sampling"]["bias"] == {"deviation": 0.5}
    assert "sampling.bias.deviaton: unknown key. Did you mean 'deviation'" in done.stderr
    assert "the bias sampler has no use for `order`" in done.stderr
