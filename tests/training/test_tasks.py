"""Figures by task, against runs of each task alone and the rewards' own records, and curricula."""

import json
import random
import shutil
from collections import Counter
from statistics import fmean

import pytest

from rl_dlm.errors import UserError
from rl_dlm.recipe.load import load_recipe
from rl_dlm.training.data_order import DataOrder
from runs import assert_same_run, faulty, lines, metrics, train

REWARD = """
import json
def odd(completions, level, **_):
    paid = [float(text[:1] in "13579") for text in completions]
    with open(__file__ + ".log", "a") as log:
        print(json.dumps([level, paid]), file=log)
    return paid
"""


@pytest.fixture
def mix(tmp_path):
    """The overrides of a mix of two files, whose column `level` names the file."""
    for name, count in (("a", 5), ("b", 9)):
        rows = [f"{number}{count},{'2718281'[:count]},{name}" for number in range(count)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["prompt,completion,Level", *rows]))
    (tmp_path / "odd.py").write_text(REWARD)
    sources = [{"name": name, **dict.fromkeys(("train", "eval"), f"{tmp_path}/{name}.csv")} for name in "ab"]
    return [f"data={json.dumps({'mix': sources})}", f"rewards=[{{name: '{tmp_path}/odd.py:odd', verdict: true}}]"]


def test_each_tasks_figures_are_those_of_its_own_completions(cli, workshop, tmp_path, mix):
    run = train(workshop, tmp_path / "run", *mix, "training.prompts_per_step=8", "training.max_steps=2")
    first, batch, last = metrics(run)
    evaluated, sampled, _ = lines(tmp_path / "odd.py.log")[-3:]
    for line, prefix, (levels, paid), group in ((first, "eval/", evaluated, 1), (batch, "", sampled, 3)):
        for task in "ab":
            own = [value for level, value in zip(levels, paid, strict=True) if level == task]
            assert line[f"{prefix}by_task/{task}/accuracy"] == fmean(own)
            assert line[f"{prefix}by_task/{task}/rows"] == len(own) / group
    whole = {key for key in batch if "/" not in key} - {"step", "grad_norm", "learning_rate", "sampler_gap"}
    assert {f"by_task/a/{key}" for key in whole} <= batch.keys()
    assert sum(last[f"by_task/{t}/kl"] * batch[f"by_task/{t}/rows"] / 8 for t in "ab") == pytest.approx(last["kl"])
    assert last["by_task/a/kl"] != last["by_task/b/kl"]
    assert all(sample["by_task"] == sample["level"] for sample in lines(run / "samples.jsonl"))

    rows = cli("compare", run, "--json")
    assert {row["metric"]: row["last"] for row in rows} == {
        key: last[key] for key in ("eval/accuracy", "eval/by_task/a/accuracy", "eval/by_task/b/accuracy")
    }
    (report,) = cli("eval", run / "recipe.yaml", "--json")
    assert report["by_task"]["b"]["accuracy"] == first["eval/by_task/b/accuracy"]
    assert "b (9 prompts)" in cli("eval", run / "recipe.yaml", "--trained", run / "final")


def test_a_supervised_tasks_loss_is_that_of_a_run_on_it_alone(workshop, tmp_path, mix):
    same = ["estimator=exact", "training.max_steps=1", "rewards=[]"]
    both = metrics(train(workshop, tmp_path / "mix", *mix, *same, "training.prompts_per_step=14", verb="sft"))
    data = f"data={{train: {tmp_path}/b.csv, eval: {tmp_path}/b.csv, task_column: Level}}"
    alone = metrics(train(workshop, tmp_path / "b", data, *same, "training.prompts_per_step=9", verb="sft"))
    assert both[0]["eval/by_task/b/loss"] == pytest.approx(alone[0]["eval/loss"]) != both[0]["eval/loss"]
    assert both[1]["by_task/b/loss"] == pytest.approx(alone[1]["loss"]) == alone[1]["by_task/b/loss"]


def order_of(workshop, tasks, *overrides):
    recipe = load_recipe(workshop / "recipe.yaml", ["training.prompts_per_step=100", *overrides])
    return DataOrder(tasks, recipe)


def test_tasks_are_drawn_by_their_weights_at_the_step_and_each_goes_through_its_rows(workshop):
    tasks = ["a"] * 10 + ["b"] * 1000
    order = order_of(workshop, tasks, "data.task_weights={a: {10: 3, 30: 0}, b: 1}")
    batches = [list(order.draw(number).values()) for number in range(40)]
    for first, share in ((0, 0.75), (15, 0.6), (30, 0)):
        drawn = [tasks[row] for batch in batches[first : first + 10] for row in batch]
        assert drawn.count("a") / 1000 == pytest.approx(share, abs=0.05 * bool(share))
    assert sorted([row for batch in batches for row in batch if row >= 10][:1000]) == list(range(10, 1010))


@pytest.mark.parametrize("size", [150, 30_000], ids=["rows-come-again", "each-row-once"])
def test_what_is_always_or_never_solved_is_drawn_at_the_floor(workshop, size):
    rates, rng, counts = [0, 0.5, 1] * (size // 3), random.Random(0), Counter()
    tasks = list(map(str, rates)) if size > 150 else [None] * size
    order = order_of(workshop, tasks, "data.curriculum={floor: 0.2}")
    for number in range(30):
        rows = order.draw(number).values()
        order.observe([(row, [rng.random() < rates[row] for _ in range(16)]) for row in rows])
        counts.update(rates[row] for row in rows if number >= 10)
    # A group of 16 fair coins has a mean 4p(1 - p) of 15/16.
    assert [counts[0] / counts[0.5], counts[1] / counts[0.5]] == pytest.approx([0.2 * 16 / 15] * 2, abs=0.04)


@pytest.mark.parametrize("setting", ["training.batches_ahead=1", "objective.dynamic_sampling=true"])
def test_a_curriculum_resumes_exactly_also_from_a_step_that_failed(workshop, tmp_path, monkeypatch, mix, setting):
    rewards = faulty(workshop, 4, "raise").replace("rewards=[", f"{mix[1][:-1]}, ")
    given = [mix[0], rewards, "data.curriculum=pass_rate", "data.task_weights={a: {0: 5, 8: 0}, b: 1}", setting]
    given += ["training.max_steps=9", "training.save_steps=3", "rewards.1.weight=0"]
    with pytest.raises(UserError, match="checkpoint-4"):
        train(workshop, tmp_path / "broken", *given)
    monkeypatch.setenv("HEALTHY", "1")
    unbroken = train(workshop, tmp_path / "unbroken", *given)
    assert_same_run(train(workshop, tmp_path / "broken", *given, resume=True), unbroken)
    assert_same_run(train(workshop, tmp_path / "fork", *given, resume_from=unbroken / "checkpoint-3"), unbroken)
    assert "by_task/a/rows" in metrics(unbroken)[1] and "by_task/a/rows" not in metrics(unbroken)[9]


def test_a_resume_on_other_rows_does_not_grade_a_stored_batch_against_them(workshop, tmp_path):
    rows = shutil.copy(workshop / "train.csv", tmp_path / "rows.csv")
    given = [f"data={{train: {rows}}}", "training.batches_ahead=1", "training.allow_changed_data=true"]
    train(workshop, tmp_path / "run", *given, "training.max_steps=1")
    rows.write_text("prompt\n77\n")
    run = train(workshop, tmp_path / "run", *given, resume=True)
    assert [line["staleness"] for line in metrics(run)] == [0, 0, 1, 2]
    assert {sample["prompt"] for sample in lines(run / "samples.jsonl") if sample["step"] > 1} == {"77"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.task_weights={a: 1, bb: 1}", "no training row has the task 'bb'. Did you mean 'b'"),
        ("data.task_weights={a: 1}", "lacks the task 'b'"),
        ("data.task_weights={a: {0: 1, 5: 0}, b: 0}", "at step 5 every weight is 0"),
        ("data.task_weights.a.csv=1", "If a task's name has a dot"),
        ("data.task_weights={a: -1, b: 1}", "greater than or equal to 0"),
        ("data={task: sudoku, task_column: levl}", "no row has 'levl'. Set it to null, or to one of: prompt"),
        ("data={task: sudoku, task_column: puzzle}", "has 20,000 values"),
        ("data={task: sudoku, name: x}", "is for a source of `mix`"),
        ("data.curriculum=hardest", "'pass_rate'"),
    ],
)
def test_mistakes_are_named(workshop, tmp_path, mix, override, message):
    with pytest.raises(UserError, match=message):
        train(workshop, tmp_path / "run", *mix, override)
    assert not (tmp_path / "run").exists()


def test_a_curriculum_needs_verdicts(workshop, tmp_path):
    with pytest.raises(UserError, match=r"data\.curriculum needs a reward with verdicts"):
        train(workshop, tmp_path, "data.curriculum=pass_rate")
