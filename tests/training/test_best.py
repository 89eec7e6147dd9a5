"""The best checkpoint, early stopping, and a user's reward as the verdict."""

import shutil

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

from rl_dlm.errors import UserError
from rl_dlm.rewards.grader import Grader
from runs import digits, lines, metrics, train, trainer_for, weights

HELD_OUT = [9, 1, 5, 2, 5, 3, 0, 8]  # by step


def scripted(completions, trainer_state, log_metric, **_):
    log_metric("height", HELD_OUT[trainer_state.global_step])
    return digits(completions)


class Crash(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise MemoryError


def trainer(folder, *callbacks, **settings):
    settings = {"max_steps": 6, "eval_steps": 1, "metric_for_best_model": "eval/height"} | settings
    return trainer_for(folder, reward=scripted, held_out=True, callbacks=list(callbacks), **settings)


def saved(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), atol=0, rtol=0)


def test_the_best_checkpoint_outlives_the_limit_a_resume_and_a_move(tmp_path):
    settings = {"save_steps": 1, "save_total_limit": 1, "load_best_model_at_end": True}
    with pytest.raises(MemoryError):
        trainer(tmp_path / "before", Crash(4), **settings).train()
    assert saved(tmp_path / "before") == [2, 4]
    run = shutil.copytree(tmp_path / "before", tmp_path / "run")  # which makes the link a folder
    with pytest.raises(UserError, match="keeps a best checkpoint"):
        trainer(run, metric_for_best_model=None).train(resume_from_checkpoint=True)
    resumed = trainer(run, **settings)
    resumed.train(resume_from_checkpoint=True)
    state = resumed.state
    assert (state.best_metric, state.best_global_step, state.best_model_checkpoint) == (5, 2, str(run / "checkpoint-2"))
    assert (saved(run), (run / "best-checkpoint").resolve()) == ([2, 6], run / "checkpoint-2")
    assert_same_weights(run / "final", run / "checkpoint-2")

    trainer(run, **settings, max_steps=7).train(resume_from_checkpoint=True)
    trainer(tmp_path / "unbroken", max_steps=7, metric_for_best_model=None).train()
    assert saved(run) == [7]
    assert_same_weights(run / "final", tmp_path / "unbroken/final")
    trainer(run, max_steps=1, metric_for_best_model=None).train(overwrite=True)
    assert not (run / "best-checkpoint").is_symlink()


def test_a_new_best_is_saved_between_saves_and_may_be_the_lowest(tmp_path):
    trainer(tmp_path / "a", max_steps=5).train()
    assert saved(tmp_path / "a") == [1, 2, 5]
    trainer(tmp_path / "b", max_steps=5, save_steps=1, save_total_limit=3, greater_is_better=False).train()
    assert saved(tmp_path / "b") == [1, 4, 5]


def test_early_stopping_keeps_its_patience_across_a_resume(tmp_path):
    with pytest.raises(MemoryError):
        trainer(tmp_path, EarlyStoppingCallback(3), Crash(4), save_steps=1).train()
    for _ in range(2):  # the second has nothing left to do
        trainer(tmp_path, EarlyStoppingCallback(3), save_steps=1).train(resume_from_checkpoint=True)
        assert metrics(tmp_path)[-1]["step"] == 5
    assert_same_weights(tmp_path / "final", tmp_path / "checkpoint-5")


def test_a_misspelt_metric_is_named_and_can_be_mended_on_a_resume(tmp_path, caplog):
    with pytest.raises(UserError, match=r"has no 'heigth'\. Did you mean 'height'"):
        trainer(tmp_path, metric_for_best_model="heigth").train()
    assert "If the next one lacks it too" in caplog.text
    trainer(tmp_path, max_steps=3).train(resume_from_checkpoint=True)
    other = trainer(tmp_path, max_steps=5, greater_is_better=False, load_best_model_at_end=True)
    other.train(resume_from_checkpoint=True)
    assert (other.state.best_global_step, other.state.best_metric) == (5, 3)


def test_a_damaged_best_checkpoint_is_not_made_final(tmp_path):
    trainer(tmp_path, max_steps=3).train()
    with (tmp_path / "checkpoint-2/model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\0\0\0\0")
    with pytest.raises(UserError, match=r"checkpoint-2, is damaged: model\.safetensors"):
        trainer(tmp_path, max_steps=3, load_best_model_at_end=True).train(resume_from_checkpoint=True)


def test_a_users_verdict_gives_accuracy_pass_at_k_and_a_stop(cli, workshop, tmp_path):
    settings = [f"rewards=[{{name: '{workshop}/rewards.py:digits', verdict: true}}, speed]", "eval.samples=4"]
    (report,) = cli("eval", workshop / "recipe.yaml", *settings, "--json")
    right = [sum(map(int, row["completion"])) >= 10 for row in lines(tmp_path / report["generations"])]
    assert 0 < report["accuracy"] == pytest.approx(sum(right) / 20) and not all(right)
    assert report["pass@4"] == sum(any(right[at : at + 4]) for at in range(0, 20, 4)) / 5
    scored = cli("score", report["generations"], "--reward", f"{workshop}/rewards.py:digits", "--verdict", "--json")
    assert [row["correct"] for row in scored] == right

    run = train(workshop, tmp_path / "run", *settings, "training.eval_steps=1", "eval.stop_at_accuracy=0.05")
    assert metrics(run)[-1]["step"] == 1
    with pytest.raises(UserError, match="`verdict` is for your own functions"):
        Grader([{"name": "format", "verdict": True}])
