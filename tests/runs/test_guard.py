"""No command loses a finished result or a starting model, and a resume continues the run that it says it does."""

import os
import random
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import TrainerCallback

from oracles import make_model
from rl_dlm import load_model
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.runs.folder import RunFolder
from runs import assert_same_run, contents, digits, metrics, train, trainer_for, weights

QUICK = ["data.eval=null", "sampling.max_new_tokens=4", "training.prompts_per_step=1", "objective.updates_per_batch=1"]


def quick(workshop, folder, steps, *overrides, **flags):
    return train(workshop, folder, *QUICK, f"training.max_steps={steps}", *overrides, **flags)


def refused(folder, message, start):
    before = contents(folder)
    with pytest.raises(UserError, match=message) as error:
        start()
    assert contents(folder) == before and "\n" not in str(error.value)


@pytest.fixture
def project(workshop, tmp_path, monkeypatch):
    """The working folder: a copy of the workshop, with a finished run of two steps in `run`."""
    monkeypatch.chdir(copy := shutil.copytree(workshop, tmp_path / "project"))
    quick(copy, "run", 2)
    return copy


@pytest.mark.parametrize("deleted", [[2], [1, 2]])
def test_a_finished_run_that_has_lost_its_checkpoints_is_never_replaced(project, deleted):
    for step in deleted:
        shutil.rmtree(f"run/checkpoint-{step}")
    before = contents(project)
    quick(project, "run", 2, resume=True)
    assert contents(project) == before
    for steps in (1, 3):
        refused(project, "finished at step 2", lambda steps=steps: quick(project, "run", steps, resume=True))


def test_nor_is_one_that_has_lost_its_logs_too_and_it_is_not_passed_off_as_another_models(project):
    shutil.rmtree("run/checkpoint-2")
    Path("run/metrics.jsonl").unlink()
    refused(project, "finished at step 2", lambda: quick(project, "run", 1, resume=True))
    shutil.rmtree("run/checkpoint-1")
    refused(project, "weights of", lambda: quick(project, "run", 2, "model=bidirectional", resume=True))


def test_an_edited_output_dir_is_honoured_and_any_text_may_be_an_option(project, cli):
    stored, before = project / "run/recipe.yaml", contents(project / "run/final")
    text = stored.read_text().replace("output_dir: run", "output_dir: next")
    stored.write_text(text.replace("extra: {}", f"extra: {{run_name: /no_think {'x' * 300}}}"))
    cli("train", stored, "training.max_steps=1", "--overwrite")
    assert contents(project / "run/final") == before and Path("next/final").exists()


def test_a_script_keeps_its_starting_model_by_name_or_loaded(project):
    def resume(model, steps):
        trainer_for("script", model, peft_config=peft.LoraConfig(r=2), max_steps=steps).train(True)

    resume("block_causal", 1)
    edited = load_model("block_causal")
    next(edited.parameters()).data += 1
    save_model(edited, "other")
    for model in (edited, load_model("other")):
        refused(project, "weights of", lambda model=model: resume(model, 2))
    resume(load_model("block_causal"), 2)


def test_a_model_that_a_callback_saves_midway_does_not_end_the_run(tmp_path):
    class Save(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.save_model()
            if state.global_step == 2:
                raise Killed

    with pytest.raises(Killed):
        (trainer := trainer_for(tmp_path, callbacks=[Save()], max_steps=3)).train()
    assert trainer_for(tmp_path, max_steps=3).train(resume_from_checkpoint=True).global_step == 3


def test_overwriting_never_deletes_what_the_run_starts_from(project):
    Path("link").symlink_to("run/final")
    quick(project, "full", 1, "lora=null")
    quick(project, "on-full", 1, "model=full/final")
    for folder, override in [
        ("run", "model=link"),
        ("run", "model=run/final/../checkpoint-1"),
        ("run", "data={train: run/samples.jsonl}"),
        ("full", "model=on-full/final"),
    ]:
        refused(project, "would delete", lambda f=folder, o=override: quick(project, f, 1, o, overwrite=True))
    for folder in ("run", "full"):
        for model in (f"{folder}/final", load_model(f"{folder}/final")):
            refused(project, "would delete", lambda f=folder, m=model: trainer_for(f, m).train(overwrite=True))
    trainer = trainer_for("run", "block_causal")
    refused(project, "the starting model", lambda: trainer.save_model("block_causal"))
    refused(project, "an earlier run", trainer.save_model)


@pytest.mark.parametrize("settings", [[], ["lora=null"]])
def test_a_resume_knows_its_starting_model_by_all_of_its_weights(project, cli, settings):
    quick(project, project / "mine", 1, *settings)
    model = load_model(project / "block_causal")
    model.backbone.get_input_embeddings().weight.data[-1, -1] += 1
    shutil.move(project / "block_causal", project / "elsewhere")
    save_model(model, project / "block_causal")
    refused(project, "weights of model.name", lambda: quick(project, project / "mine", 2, *settings, resume=True))
    assert "weights of model.name" in cli("train", project / "mine/recipe.yaml", "--resume", "--dry-run", code=1)
    moved = f"model={project}/elsewhere"
    resumed = quick(project, project / "mine", 2, *settings, moved, resume=True)
    assert_same_run(resumed, quick(project, project / "unbroken", 2, *settings, moved))


def test_a_run_that_recorded_no_model_is_checked_by_its_adapter(project):
    Path("run/inputs.json").unlink()
    model = load_model("block_causal")
    next(model.parameters()).data += 1
    save_model(model, "block_causal")
    refused(project, "weights of model.name", lambda: quick(project, "run", 3, resume=True))
    quick(project, "full", 1, "lora=null")
    Path("full/inputs.json").unlink()
    Path("elsewhere").mkdir()
    moved = f"model={shutil.move('block_causal', 'elsewhere')}"  # nothing could tell that it is the KL reference
    refused(project, "model.name: ", lambda: quick(project, "full", 2, "lora=null", moved, resume=True))


def test_a_resume_refuses_prompts_that_encode_differently(project):
    tokenizer = Path("block_causal/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace('"3":', '"x":').replace('"1":', '"3":').replace('"x":', '"1":'))
    refused(project, "no longer encode", lambda: quick(project, "run", 3, resume=True))


def test_the_dry_run_refuses_the_resumes_that_the_run_refuses(project, cli):
    command = ["train", project / "run/recipe.yaml", "training.max_steps=3", "--resume"]
    cli(*command, "--dry-run")
    for name in ("train.csv", "run/checkpoint-2/optimizer.pt", "run/inputs.json"):
        whole = (project / name).read_bytes()
        (project / name).write_bytes(whole[:-3])
        assert cli(*command, "--dry-run", code=1) == cli(*command, code=1)
        (project / name).write_bytes(whole)


def test_a_copied_or_moved_run_or_project_resumes_where_it_is(project, tmp_path, cli, monkeypatch):
    unbroken, before = quick(project, tmp_path / "unbroken", 3), contents(project / "run")
    copy = shutil.copytree(project / "run", tmp_path / "copy")
    cli("train", copy / "recipe.yaml", "training.max_steps=3", "--resume")
    assert_same_run(copy, unbroken)
    second = shutil.copytree(project, tmp_path / "second")
    assert_same_run(quick(second, second / "run", 3, resume=True), unbroken)
    assert contents(project / "run") == before
    (second / "rewards.py").write_text("def digits(completions, **_): return [1] * len(completions)")
    other = f"rewards=[{second}/rewards.py:digits]"
    refused(project, "rewards.0.name", lambda: quick(project, project / "run", 3, other, resume=True))
    moved = project.rename(tmp_path / "moved")
    cli("train", moved / "run/recipe.yaml", "training.max_steps=3", "--resume")
    assert_same_run(moved / "run", unbroken)
    assert not project.exists() and not (tmp_path / "run").exists()


def test_weights_that_were_trained_but_not_saved_never_become_step_0(tmp_path):
    def interrupted(completions, trainer_state, **_):
        if trainer_state.global_step:
            raise KeyboardInterrupt
        return digits(completions)

    trainer = trainer_for(tmp_path, model := make_model(), interrupted, max_steps=3)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    refused(tmp_path, "has changed its weights", lambda: trainer.train(resume_from_checkpoint=True))
    again = trainer_for(tmp_path, model, max_steps=3)
    refused(tmp_path, "weights of the loaded model", lambda: again.train(resume_from_checkpoint=True))
    assert trainer_for(tmp_path, max_steps=3).train(resume_from_checkpoint=True).global_step == 3


def test_a_run_that_a_callback_stopped_goes_on_from_where_it_stopped(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    trainer_for(tmp_path / "run", callbacks=[Stop()], max_steps=2).train()
    trainer_for(tmp_path / "run", max_steps=2).train(resume_from_checkpoint=True)
    trainer_for(tmp_path / "unbroken", max_steps=2).train()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_run_goes_on_once_its_target_is_raised(tmp_path):
    def half_right(completions, **_):
        return [index % 2 for index in range(len(completions))]

    for target, steps in [(0.2, 1), (0.2, 1), (0.9, 3)]:
        settings = {"max_steps": 3, "eval_steps": 1, "eval": {"stop_at_accuracy": target}, "held_out": True}
        trainer_for(tmp_path, reward={"name": half_right, "verdict": True}, **settings).train(True)
        assert metrics(tmp_path)[-1]["step"] == steps


def test_an_extended_run_follows_its_new_schedule_from_the_first_step(workshop, tmp_path):
    for steps in (2, 4):
        quick(workshop, tmp_path, steps, "training.lr_scheduler_type=linear", resume=True)
    assert [line["learning_rate"] for line in metrics(tmp_path)] == pytest.approx([0.01, 0.005, 0.005, 0.0025])


def test_a_resume_whose_last_batch_has_no_rewards_ends_as_the_unbroken_run(tmp_path):
    def gap(completions, trainer_state, **_):
        return [None] * len(completions) if trainer_state.global_step == 1 else digits(completions)

    trainer_for(tmp_path / "unbroken", reward=gap, max_steps=2, save_steps=1).train()
    shutil.copytree(tmp_path / "unbroken", tmp_path / "run", ignore=shutil.ignore_patterns("final", "checkpoint-2"))
    trainer_for(tmp_path / "run", reward=gap, max_steps=2, save_steps=1).train(resume_from_checkpoint=True)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(2))
def test_any_sequence_of_kills_resumes_copies_and_extensions_leaves_every_result_whole(
    workshop, tmp_path, monkeypatch, seed
):
    """A kill falls on any one of the calls that change the folder. A run's every `final` must be the unbroken run's."""
    rng, calls_left, unbroken = random.Random(seed), [-1], quick(workshop, tmp_path / "unbroken", 4)

    def mortal(function):
        def call(*arguments, **options):
            calls_left[0] -= 1
            if calls_left[0] == 0:
                raise Killed
            return function(*arguments, **options)

        return call

    for owner, name in [(os, "rename"), (os, "replace"), (os, "unlink"), (RunFolder, "append")]:
        monkeypatch.setattr(owner, name, mortal(getattr(owner, name)))
    lengths, results = {tmp_path / "0": 1}, {}
    for _ in range(12):
        folder = rng.choice(list(lengths))
        if folder.exists() and rng.random() < 0.2:
            copy = shutil.copytree(folder, tmp_path / str(len(lengths)))
            lengths[copy], folder = lengths[folder], copy
        lengths[folder] = min(4, lengths[folder] + rng.randrange(2))
        calls_left[0] = rng.randrange(1, 40)
        try:
            quick(workshop, folder, lengths[folder], "training.save_total_limit=1", resume=True)
            results[folder] = lengths[folder]
        except Killed:
            pass
        calls_left[0] = -1
        for each, steps in results.items():
            assert metrics(each)[:steps] == metrics(unbroken)[:steps]
            found = weights(next(filter(Path.exists, [each / "final", each / ".saving/.deleting"])))
            later = (weights(unbroken / f"checkpoint-{step}") for step in range(steps, 5))
            assert any(all(torch.equal(found[name], known[name]) for name in known) for known in later)
    for folder in lengths:
        assert_same_run(quick(workshop, folder, 4, resume=True), unbroken)
