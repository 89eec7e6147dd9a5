"""SIGTERM in a step that would outlast the job."""

import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from transformers import TrainerCallback

from rl_dlm.distributed import preemption
from rl_dlm.errors import Interrupted
from runs import assert_same_run, digits, faulty, trainer_for
from several_runs import continue_runs


def preempt(seconds):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(seconds)


class Scheduler(TrainerCallback):
    """Preempts the run in one phase, once `step` updates are done. Its reward draws from the global generators."""

    def __init__(self, phase=None, step=None):
        self.phase, self.step, self.state = phase, step, None

    def reach(self, phase, seconds=60):
        if self.state and (phase, self.state.global_step) == (self.phase, self.step):
            self.phase = None
            preempt(seconds)

    def on_train_begin(self, args, state, control, model, **_):
        self.state = state
        model.get_input_embeddings().register_forward_hook(lambda *_: self.reach("sampling"))

    def on_substep_end(self, *_, **__):
        self.reach("update", 0.2)

    def reward(self, completions, **_):
        noise = [random.random() + torch.rand(()).item() for _ in completions]
        self.reach("reward")
        return [value + extra for value, extra in zip(digits(completions), noise, strict=True)]


def run(folder, scheduler):
    settings = {"max_steps": 5, "eval_steps": 3, "gradient_accumulation_steps": 2, "held_out": True}
    objective = {"updates_per_batch": 2}
    trainer = trainer_for(folder, reward=scheduler.reward, callbacks=[scheduler], objective=objective, **settings)
    trainer.train(resume_from_checkpoint=True)
    return folder


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), Scheduler())


@pytest.mark.parametrize(
    ("phase", "step"),
    [("sampling", 0), ("sampling", 2), ("reward", 2), ("update", 1), ("update", 4), ("reward", 3), ("sampling", 5)],
    ids=["at-once", "sampling", "reward", "second-update", "first-update", "evaluation", "last-evaluation"],
)
def test_the_last_whole_step_is_saved_and_resumes_bit_for_bit(tmp_path, monkeypatch, unbroken, phase, step):
    monkeypatch.setattr(preemption, "PATIENCE_SECONDS", 0.05)
    started = time.monotonic()
    with pytest.raises(Interrupted, match=f"checkpoint-{step}" if step else "before any update"):
        run(tmp_path, Scheduler(phase, step))
    assert time.monotonic() - started < 30
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == [f"checkpoint-{step}"] * bool(step)
    assert_same_run(run(tmp_path, Scheduler()), unbroken)


def test_a_second_ctrl_c_inside_a_reward_stops_at_once(tmp_path):
    def reward(completions, **_):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted, match="without saving"):
        trainer_for(tmp_path, reward=reward).train()


@pytest.mark.processes
def test_under_torchrun_a_step_longer_than_the_grace_period_loses_only_itself(workshop, tmp_path, monkeypatch):
    """One rank is deep in a reward, and the other already waits for it."""
    settings = [workshop / "recipe.yaml", faulty(workshop, 2, "slow"), "training.save_steps=100"]
    settings += ["training.deepspeed=zero2"]
    broken, unbroken = ([*settings, f"training.output_dir={tmp_path / name}"] for name in ("broken", "unbroken"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", "-m", "rl_dlm", "train", *broken]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as torchrun:
        assert any("asleep" in line for line in torchrun.stderr)
        torchrun.terminate()
        errors = torchrun.stderr.read()
    assert "checkpoint-2. Continue with --resume" in errors
    assert "forcefully" not in errors

    monkeypatch.setenv("HEALTHY", "1")
    continue_runs(2, [broken, unbroken])
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
