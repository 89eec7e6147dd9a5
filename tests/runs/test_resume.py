import errno
import shutil

import pytest
import torch

from rl_dlm import load_model
from rl_dlm.errors import Interrupted, UserError
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.runs.folder import RunFolder
from runs import assert_same_run, faulty, metrics, train, weights


@pytest.mark.parametrize(
    ("verb", "overrides"),
    [
        ("train", []),
        ("train", ["lora=null"]),
        ("train", ["model.name={workshop}/bidirectional", "sampling.cache=prefix", "estimator.cache=prefix"]),
        ("sft", ["lora.dropout=0.3", "training.gradient_accumulation_steps=2"]),
    ],
)
def test_a_resume_between_two_updates_on_one_batch_equals_an_unbroken_run(workshop, tmp_path, verb, overrides):
    overrides = [*(text.format(workshop=workshop) for text in overrides), "training.lr_scheduler_type=linear"]
    unbroken = train(workshop, tmp_path / "unbroken", *overrides, verb=verb)
    broken = shutil.copytree(unbroken, tmp_path / "broken")
    for name in ("checkpoint-2", "checkpoint-3", "checkpoint-4", "final"):
        shutil.rmtree(broken / name)
    assert_same_run(train(workshop, broken, *overrides, verb=verb, resume=True), unbroken)
    shutil.rmtree(broken / "final")
    assert_same_run(train(workshop, broken, *overrides, verb=verb, resume=True), unbroken)


@pytest.mark.parametrize(
    ("fault", "error", "message", "saved"),
    [
        ("SIGTERM", Interrupted, "after step 3, and saved", 3),
        ("SIGINT", Interrupted, "after step 3, and saved", 3),
        ("raise", UserError, "(?s)faulty failed on sample.*boom.*checkpoint-2", 2),
        ("huge", UserError, r"(?s)faulty failed.*1e\+300.*checkpoint-2", 2),
    ],
)
def test_a_stopped_run_saves_and_resumes(workshop, tmp_path, monkeypatch, fault, error, message, saved):
    overrides = [faulty(workshop, 2, fault), "training.save_steps=100", "objective.advantage=mean"]
    with pytest.raises(error, match=message):
        train(workshop, tmp_path / "run", *overrides)
    assert [path.name for path in (tmp_path / "run").iterdir() if path.is_dir()] == [f"checkpoint-{saved}"]
    monkeypatch.setenv("HEALTHY", "1")
    resumed = train(workshop, tmp_path / "run", *overrides, resume=True)
    assert_same_run(resumed, train(workshop, tmp_path / "unbroken", *overrides))


def test_failed_samples_can_be_left_out_and_counted(workshop, tmp_path):
    run = train(workshop, tmp_path, faulty(workshop, 2, "raise"), "training.on_reward_error=skip")
    assert [line.get("left_out") for line in metrics(run)] == [None, 0, None, 9, None]


def test_a_non_finite_gradient_under_a_finite_loss_never_reaches_the_weights(workshop, tmp_path, monkeypatch):
    score, calls = Scorer.__call__, []

    def poisoned(self, plans):
        scores = score(self, plans)
        if scores.log_probs.requires_grad and (calls.append(1) or len(calls) == 2):
            scores.log_probs.register_hook(lambda gradient: gradient * torch.nan)
        return scores

    monkeypatch.setattr(Scorer, "__call__", poisoned)
    with pytest.raises(UserError, match="not finite in step 2"):
        train(workshop, tmp_path, "training.save_steps=100")
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "checkpoint-1").values())


def test_a_full_disk_leaves_the_last_checkpoint_whole(workshop, tmp_path, monkeypatch):
    save = torch.save

    def full(value, path, **options):
        if "checkpoint-3" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(value, path, **options)

    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(UserError, match=r"(?s)No space left.*--resume"):
        train(workshop, tmp_path, "training.save_total_limit=1")
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["checkpoint-2"]
    assert load_model(tmp_path / "checkpoint-2").logits(torch.tensor([[1]])).isfinite().all()


def test_running_out_of_memory_names_the_keys(workshop, tmp_path, monkeypatch):
    monkeypatch.setattr(Scorer, "__call__", lambda *_: torch.empty(2**58))
    with pytest.raises(UserError, match=r"Out of memory.*training\.positions_per_pass"):
        train(workshop, tmp_path)


def test_a_used_folder_is_kept_unless_asked(workshop, tmp_path, caplog):
    train(workshop, tmp_path, "training.max_steps=2")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already holds a run"):
        train(workshop, tmp_path)
    with pytest.raises(UserError, match=r"(?s)sampling.temperature: 1.0 -> 0.5.*learning_rate: 0.01 -> 0.1"):
        train(workshop, tmp_path, "training.learning_rate=0.1", "sampling.temperature=0.5", resume=True)
    with pytest.raises(UserError, match="would delete the starting model"):
        train(workshop, tmp_path, f"model.name={tmp_path}/final", overwrite=True)

    train(workshop, tmp_path, "training.max_steps=3", resume=True)
    assert "training.max_steps: 2 -> 3" in caplog.text
    assert [line["step"] for line in metrics(tmp_path)] == [0, 1, 2, 3]

    train(workshop, tmp_path, "training.max_steps=1", overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["checkpoint-1", "final"]
    assert (tmp_path / "notes.txt").read_text() == "mine"

    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="newer rl-dlm"):
        train(workshop, tmp_path, resume=True)


def test_two_runs_cannot_share_a_folder_nor_replace_a_users_recipe(workshop, tmp_path):
    first = RunFolder(tmp_path / "run")
    first.open({"training": {}}, {}, (), overwrite=False)
    with pytest.raises(UserError, match="Another run"):
        train(workshop, tmp_path / "run", resume=True)
    first.close()
    with pytest.raises(UserError, match="but no run"):
        train(workshop, workshop, overwrite=True)
