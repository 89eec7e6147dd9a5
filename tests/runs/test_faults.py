"""Runs that meet misbehaving rewards, changed inputs, damaged files and a full disk."""

import errno
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from layouts import write_checkpoint
from oracles import MASK, PROMPTS
from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer, load_model
from rl_dlm.analysis.runs import arms_of
from rl_dlm.cli.main import app
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.export import export_model
from runs import assert_same_run, contents, digits, lines, metrics, train, trainer_for, weights


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def printed(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("value", [0.35, 1, 10])
def test_rewards_a_rounding_step_apart_are_a_tie(tmp_path, value):
    near = [float(np.float32(value)), float(np.nextafter(np.float32(value), np.float32(0)))]
    trainer_for(tmp_path, reward=lambda completions, **_: near * 6).train()
    assert [(line["no_spread_share"], line["grad_norm"]) for line in metrics(tmp_path)] == [(1, 0)]


def test_rewards_that_are_truly_small_still_train(tmp_path):
    trainer_for(tmp_path / "small", reward=lambda completions, **_: [1e-7 * r for r in digits(completions)]).train()
    trainer_for(tmp_path / "plain").train()
    assert metrics(tmp_path / "small")[0]["grad_norm"] == pytest.approx(metrics(tmp_path / "plain")[0]["grad_norm"])


@pytest.mark.parametrize("steps", [2, 9])
def test_a_run_in_which_nothing_is_graded_fails_and_names_the_reward(tmp_path, steps):
    def broken(completions, **_):
        raise KeyError("gold")

    def silent(completions, **_):
        return [None] * len(completions)

    for reward, cause in ((broken, "broken: it raised KeyError"), (silent, "silent returned None")):
        for flags in ({"overwrite": True}, {"resume_from_checkpoint": True}):
            with pytest.raises(UserError, match=f"No sample could be graded.*{cause}"):
                trainer_for(tmp_path, reward=reward, on_reward_error="skip", max_steps=steps).train(**flags)
        assert not (tmp_path / "final").exists()


def test_a_reward_that_never_varies_is_named_and_told_that_it_gets_messages(tmp_path, caplog):
    def zeros(completions, **_):
        return [text.count("0") for text in completions]

    def varied(completion_ids, **_):
        return list(map(sum, completion_ids))

    args = DiffusionGRPOConfig(tmp_path, max_steps=1, prompts_per_step=1, sampling={"max_new_tokens": 4})
    rows = [{"prompt": [{"role": "user", "content": "Hi"}], "target": np.int64(4)}]
    DiffusionGRPOTrainer(write_checkpoint("sdar", tmp_path / "sdar"), [varied, zeros], args, rows, rows).train()
    assert caplog.text.count("never varied") == 1 and "zeros has never varied" in caplog.text
    assert "gets messages" in caplog.text and lines(tmp_path / "eval_rows.jsonl")[0]["target"] == 4


def test_what_a_reward_logs_overwrites_nothing_and_every_line_is_strict_json(tmp_path):
    def clashing(completions, log_metric, log_extra, **_):
        log_metric("loss", 123)
        log_metric("step", 7.5)
        log_extra("prompt", ["other"] * len(completions))
        log_extra("margin", [float("nan")] * len(completions))
        return digits(completions)

    trainer_for(tmp_path, reward=clashing, held_out=True).train()
    line, sample = metrics(tmp_path)[1], lines(tmp_path / "samples.jsonl")[0]
    assert (line["step"], line["extra/loss"], line["extra/step"]) == (1, 123, 7.5) and abs(line["loss"]) < 1
    assert (sample["prompt"], sample["extra/prompt"], sample["margin"]) == (PROMPTS[0], "other", None)


@pytest.fixture
def own(workshop, tmp_path):
    """A copy of the workshop whose files a test may change, with a run of two steps."""
    copy = shutil.copytree(workshop, tmp_path / "workshop")
    train(copy, tmp_path / "run", "training.max_steps=2")
    return copy


def test_a_resume_refuses_other_rows_until_they_are_accepted_and_names_a_changed_file(own, tmp_path, caplog):
    run = tmp_path / "run"
    assert json.loads((run / "inputs.json").read_text())["packages"]["transformers"] == transformers.__version__
    (own / "train.csv").write_text((own / "train.csv").read_text().replace("314,", "999,"))
    (own / "rewards.py").write_text((own / "rewards.py").read_text() + "# mended\n")
    before = contents(run)
    for overrides, message in [([], "training data is not.*allow_changed_data"), (["training.max_steps=1"], "is past")]:
        with pytest.raises(UserError, match=message):
            train(own, run, *overrides, resume=True)
        assert contents(run) == before
    train(own, run, "training.allow_changed_data=true", "rewards.0.timeout=30", resume=True)
    assert f"a changed file, {own / 'rewards.py'}" in caplog.text and "changed training data" in caplog.text
    assert "rewards.0.timeout" in caplog.text and len(metrics(run)) == 5


def test_from_python_a_refused_resume_changes_nothing_either(tmp_path):
    trainer_for(tmp_path, max_steps=2).train()
    before = contents(tmp_path)
    with pytest.raises(UserError, match=r"is past training\.max_steps"):
        trainer_for(tmp_path).train(resume_from_checkpoint=True)
    assert contents(tmp_path) == before


def test_damage_to_any_one_file_is_named_or_changes_nothing(workshop, tmp_path, caplog):
    rng, whole = random.Random(0), train(workshop, tmp_path / "whole")
    stopped = train(workshop, tmp_path / "stopped", "training.max_steps=3")
    shutil.rmtree(stopped / "final")

    def flipped(data):
        at = rng.randrange(len(data))
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]

    files = [path for path in (stopped / "checkpoint-3").rglob("*") if path.is_file()]
    assert {"optimizer.pt", "episodes-0.pt", "progress.json"} <= {path.name for path in files}
    for path in files:
        data = path.read_bytes()
        for damaged in (None, data[: len(data) // 2], flipped(data)):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(
                UserError, match=f"checkpoint-3 is damaged: .*{path.name}.* from checkpoint-2, which is whole"
            ):
                train(workshop, stopped, resume=True)
        path.write_bytes(data)

    for name in ("run.json", "inputs.json", "metrics.jsonl", "recipe.yaml"):
        copy = shutil.copytree(stopped, tmp_path / name)
        (copy / name).write_bytes((copy / name).read_bytes()[:7])
        if name in ("recipe.yaml", "inputs.json"):
            with pytest.raises(UserError, match=f"{name} is damaged"):
                train(workshop, copy, resume=True)
            (copy / name).unlink()
        train(workshop, copy, resume=True)
        torch.testing.assert_close(weights(copy / "final"), weights(whole / "final"), atol=0, rtol=0)
        assert metrics(copy)[-1]["step"] == 4 and (name != "metrics.jsonl" or str(copy / name) in caplog.text)
    shutil.rmtree(stopped / "checkpoint-3")
    assert_same_run(train(workshop, stopped, resume=True), whole)


def test_a_full_disk_gets_a_message_and_eval_still_prints(own, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(tmp_path / "run")
    monkeypatch.setattr(Path, "write_text", full)
    for name in ("run", "new"):
        with pytest.raises(UserError, match=r"No space left on device\. Free some space"):
            train(own, tmp_path / name, resume=True)
    assert contents(tmp_path / "run") == before
    result = command("eval", tmp_path / "run/recipe.yaml", "--json")
    assert printed(result)[0]["reward"] > 0 and "No space left" in str(result.exception)


def test_eval_takes_several_trained_models_and_pairs_each_with_the_base(own, tmp_path):
    first, second = (tmp_path / f"run/checkpoint-{step}" for step in (1, 2))
    arguments = ["eval", tmp_path / "run/recipe.yaml", "--trained", first, "--trained", second]
    base, *trained = printed(command(*arguments, "--json"))
    assert [row["model"] for row in trained] == [str(first), str(second)]
    assert [row["reward_change"] for row in trained] == pytest.approx(
        [row["reward"] - base["reward"] for row in trained]
    )
    table = command(*arguments).stdout
    assert "checkpoint-1" in table and "checkpoint-2" in table


@pytest.mark.parametrize("by_name", [True, False])
def test_a_run_from_python_can_be_evaluated_by_its_recipe(workshop, tmp_path, by_name):
    model = workshop / "bidirectional" if by_name else None
    trainer_for(tmp_path, model=model, held_out=True, reward_weights=[2], objective={"advantage": lambda r: r}).train()
    (report,) = printed(command("eval", tmp_path / "recipe.yaml", "--json"))
    # A model that no folder holds as it was is evaluated as it ended.
    assert report["reward"] == pytest.approx(metrics(tmp_path)[0 if by_name else -1]["eval/reward"])
    assert "its script resumes it" in str(command("train", tmp_path / "recipe.yaml").exception)


def test_a_command_imports_only_the_functions_that_it_uses(workshop, tmp_path, cli):
    (tmp_path / "own.py").write_text("open('imported', 'w').close()")
    unused = ["objective={name: own.py:loss, advantage: own.py:advantage}", "estimator=own.py:views"]
    cli("generate", workshop / "recipe.yaml", *unused, "rewards=[own.py:reward]", "-p", "31")
    cli("eval", workshop / "recipe.yaml", *unused)
    assert not (tmp_path / "imported").exists()


def test_eval_finds_an_adapters_base_where_the_recipe_says(own, tmp_path, cli):
    moved = (own / "block_causal").rename(tmp_path / "moved")
    _, trained = cli("eval", own / "recipe.yaml", f"model={moved}", "--trained", tmp_path / "run/final", "--json")
    assert trained["reward"] == pytest.approx(metrics(tmp_path / "run")[-1]["eval/reward"])


def test_eval_asks_for_a_reward_that_it_cannot_load(workshop, tmp_path):
    trainer_for(tmp_path, reward=lambda completions, **_: digits(completions), held_out=True).train()
    assert "add rewards=" in str(command("eval", tmp_path / "recipe.yaml").exception)
    assert printed(command("eval", tmp_path / "recipe.yaml", f"rewards=[{workshop}/rewards.py:digits]", "--json"))


def test_samples_can_be_graded_again(workshop, tmp_path):
    train(workshop, tmp_path, "data.columns={answer: completion}", "rewards=[{name: match, options: {partial: true}}]")
    again = printed(command("score", tmp_path / "samples.jsonl", "--reward=match", "--option=partial=true", "--json"))
    rewards = [line["reward"] for line in lines(tmp_path / "samples.jsonl")]
    assert [row["reward"] for row in again] == rewards and any(rewards)


def test_a_stock_export_of_a_bidirectional_model_is_bidirectional_in_transformers(workshop, tmp_path):
    export_model(str(workshop / "bidirectional"), tmp_path, stock=True)
    ids, expected = torch.tensor([[3, MASK, 4, MASK]]), load_model(workshop / "bidirectional")
    for attention in ("sdpa", "eager"):
        stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=attention)
        torch.testing.assert_close(stock(ids).logits, expected.logits(ids))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).mask_token_id == stock.config.mask_token_id == MASK
    torch.testing.assert_close(load_model(tmp_path).logits(ids), expected.logits(ids))


def test_plot_joins_seeds_and_labels_lines_by_what_differs(workshop, tmp_path):
    runs = {"a": [], "b": ["training.seed=1", "training.report_to=tensorboard"], "c": ["training.learning_rate=0.5"]}
    folders = [train(workshop, tmp_path / name, "training.max_steps=1", *each) for name, each in runs.items()]
    assert arms_of(folders) == {"training.learning_rate=0.01": folders[:2], "training.learning_rate=0.5": folders[2:]}
    assert list(arms_of(folders[:2])) == ["a"]
