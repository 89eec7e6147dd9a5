"""The health line, on made-up metrics whose trouble starts at a known step. tests/test_docs.py has a real collapse."""

import random
import shlex
from statistics import fmean, stdev

import pytest
from transformers import TrainerCallback

from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.health import Health
from runs import assert_same_run, train, trainer_for

CALM = {"no_spread_share": 0.4, "entropy": 0.3, "completion_length": 100, "truncated_share": 0.1, "sampler_gap": 0.04}


def batch(rng, rate):
    """The figures of 16 prompts whose groups pass or fail as one, which is the noisiest that they can be."""
    rewards = [rng.random() < rate for _ in range(16)]
    return {"reward": fmean(rewards), "reward_std": stdev(rewards), "rows": 16}


@pytest.fixture
def watch(workshop, tmp_path):
    def watch(lines, *overrides):
        recipe = resolve(load_recipe(workshop / "recipe.yaml", ["training.prompts_per_step=16", *overrides]), "train")
        (folder := RunFolder(tmp_path)).open(recipe.resolved(), {}, (), overwrite=True)
        folder.append("metrics.jsonl", ({"step": step} | CALM | line for step, line in enumerate(lines, 1)))
        folder.close()
        return Health(folder).alarms

    return watch


def test_noise_alone_raises_no_alarm_in_a_long_run(watch):
    rng = random.Random(0)
    assert watch(batch(rng, 0.5) for _ in range(2000)) == []


@pytest.mark.parametrize(
    ("changed", "text"),
    [
        ({"reward": 0, "reward_std": 0, "no_spread_share": 1, "entropy": 2}, "has"),
        ({"entropy": 1.2}, "entropy has gone from 0.3 to"),
        ({"completion_length": 20}, "completion_length has gone from 100 to"),
        ({"completion_length": 250}, "completion_length has gone from 100 to"),
        ({"truncated_share": 0.9}, "truncated_share has gone from 0.1 to"),
        ({"no_spread_share": 0.95}, "all completions got the same reward"),
        ({"sampler_gap": 0.3}, "sampler_gap is 0.30"),
    ],
)
def test_each_trouble_raises_one_alarm_soon_after_it_starts(watch, changed, text):
    steady = {"reward": 0.6, "reward_std": 0.5}
    (alarm,) = watch([steady] * 50 + [steady | changed] * 100, "objective.updates_per_batch=1")
    assert 50 < alarm.step <= 60 and 45 <= alarm.good_step <= (55 if "same" in text else 50) and text in alarm.sign.text


def test_a_constant_reward_never_falls_by_rounding(watch):
    rng = random.Random(0)
    assert watch({"reward": 0.1, "reward_std": 0, "rows": rng.randint(1, 16)} for _ in range(200)) == []


def test_a_healthy_run_ends_with_its_newest_checkpoints_and_holds_few_more_on_the_way(tmp_path):
    class Counting(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            counts.append(len(RunFolder(tmp_path).checkpoints()))

    def steady(completions, **_):
        return [index % 2 for index in range(len(completions))]

    counts = []
    trainer_for(tmp_path, reward=steady, callbacks=[Counting], max_steps=15, save_steps=5, save_total_limit=1).train()
    assert counts[5:] == [1, 1, 1, 1, 1, 2, 2, 2, 1, 1]
    assert [path.name for path in RunFolder(tmp_path).checkpoints()] == ["checkpoint-15"]


def test_a_shift_to_harder_tasks_is_no_collapse_but_a_fall_on_one_of_them_is(watch):
    def shifting(fall):
        rng = random.Random(0)
        for step in range(200):
            tasks = {"easy": batch(rng, 0.9 - fall * (step > 150)), "hard": batch(rng, 0.1)}
            by_task = {f"by_task/{task}/{name}": value for task in tasks for name, value in tasks[task].items()}
            yield batch(rng, 0.9 - 0.004 * step) | by_task

    weights = "data.task_weights={easy: {0: 1, 200: 0}, hard: {0: 0, 200: 1}}"
    assert watch(shifting(0)) != [] and watch(shifting(0), weights) == []
    assert "by_task/easy/reward has fallen" in watch(shifting(0.7), weights)[0].sign.text


def test_the_named_checkpoint_is_kept_also_after_a_resume_and_the_command_runs(cli, workshop, tmp_path, caplog):
    (tmp_path / "falls.py").write_text(
        "def falls(completions, trainer_state, **_):\n"
        "    return [index % 3 / 10 - 5 * (trainer_state.global_step > 8) for index in range(len(completions))]"
    )
    given = [f"rewards=[{tmp_path}/falls.py:falls]", "objective={group_size: 3}", "data.eval=null"]
    given += ["training.save_steps=3", "training.save_total_limit=1", "training.learning_rate=1e-4"]
    unbroken = train(workshop, tmp_path / "unbroken", *given, "training.max_steps=18")
    caplog.clear()
    run = train(workshop, tmp_path / "it's a run", *given, "training.max_steps=14")
    train(workshop, run, *given, "training.max_steps=18", resume=True)
    (line,) = (message for message in caplog.messages if "collapsing" in message)
    assert "reward has fallen from 0.1 to" in line and "The last good checkpoint is checkpoint-6." in line
    assert_same_run(run, unbroken)
    assert [[path.name for path in RunFolder(each).checkpoints()] for each in (run, unbroken)] == [
        ["checkpoint-6", "checkpoint-18"]
    ] * 2
    logged = cli(*shlex.split(line.partition("Go on with: rl-dlm")[2]), "training.max_steps=7", "--json")
    assert logged[-1]["learning_rate"] == 1e-5 and (tmp_path / "it's a run-from-6/final").is_dir()
