"""reasoning-gym's tasks as data, with their own graders."""

import json
import re
from pathlib import Path

import pytest
import reasoning_gym
from pydantic import ValidationError

from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.errors import RewardError
from rl_dlm.rewards.grader import Grader
from rl_dlm.rewards.reasoning_gym import problems
from runs import lines, train

SUMS = {"name": "chain_sum", "config": {"min_terms": 2, "max_terms": 2, "min_digits": 2, "max_digits": 2}}


def rows_of(split, **options):
    return load_rows(DataConfig(task="reasoning_gym", options={"train_rows": 300, "test_rows": 40, **options}), split)


@pytest.fixture(scope="module")
def sums():
    return rows_of("eval", **SUMS)


def test_splits_are_apart_and_only_a_full_score_is_correct(sums):
    assert len({row["prompt"] for row in sums + rows_of("train", **SUMS, seed=1)}) == 340
    values = [str(eval(re.search(r"\d+ [-+] \d+", row["prompt"])[0])) for row in sums]
    with Grader(["reasoning_gym"]) as grader:
        assert grader.grade(sums, [f"So: <answer> {value} </answer>" for value in values]).total == [1] * 40
        wrong = [f"<answer>{int(values[0]) + 1}</answer>", values[0], f"<answer>{values[0]} or 1000</answer>"]
        grades = grader.grade(sums[:1] * 3, wrong)
        assert (grades.total, grades.correct) == ([0] * 3, [False] * 3)

        name, config, seed, digest = json.loads(sums[0]["reasoning_gym"])
        moved = {"reasoning_gym": json.dumps([name, config, seed + 1, digest])}
        assert "another question" in grader.grade([moved], [wrong[0]]).notes[0]
        unsafe = {"reasoning_gym": json.dumps(["n_queens", "{}", 0, digest])}
        assert "runs the model's text as Python" in grader.grade([unsafe], [wrong[0]]).notes[0]


def test_a_task_with_no_single_answer_is_graded_by_its_rebuilt_entry():
    (row,) = rows_of("eval", name="graph_color", test_rows=1)
    edges = eval(re.search(r"Edges: (.*)", row["prompt"])[1])
    vertices, colours = eval(re.search(r"Vertices: (.*)", row["prompt"])[1]), {}
    for vertex in vertices:
        taken = {colours.get(a + b - vertex) for a, b in edges if vertex in (a, b)}
        colours[vertex] = min({1, 2, 3} - taken)
    answers = [f"<answer>{json.dumps(each)}</answer>" for each in (colours, dict.fromkeys(vertices, 1))]
    with Grader([{"name": "reasoning_gym", "options": {"partial": True}}]) as grader:
        grades = grader.grade([row] * 2, answers)
    assert "answer" not in row
    assert (grades.total, grades.correct) == ([1, 0.01], [True, False])


def test_wrong_answers_that_their_graders_would_pay_earn_nothing():
    spoilers = {
        "game_of_life_halting": lambda gold: str(gold == "False"),
        "complex_arithmetic": lambda _: "nan + nani",
        "number_sorting": lambda gold: re.sub(r"-?[\d.]+", "nan", gold),
        "gsm_symbolic": lambda gold: f"-{gold}",
    }
    with Grader(["reasoning_gym"]) as grader:
        for name, spoil in spoilers.items():
            dataset = reasoning_gym.create_dataset(name, seed=0, size=1)
            entry = dataset[0]
            assert dataset.score_answer(spoil(entry["answer"]), entry) == 1
            row = {"reasoning_gym": json.dumps([name, "{}", 0, problems.digest_of(entry["question"])])}
            answers = [f"<answer>{text}</answer>" for text in (entry["answer"], spoil(entry["answer"]))]
            assert grader.grade([row] * 2, answers).total == [1, 0]


def test_the_refused_tasks_are_those_whose_source_evaluates_the_answer():
    evaluates = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer\b")
    sources = (path.read_text() for path in Path(reasoning_gym.__file__).parent.rglob("*.py"))
    found = {name for text in sources if evaluates.search(text) for name in re.findall(r'DATASET_NAME = "(\w+)"', text)}
    assert found == set(problems.RUN_THE_ANSWER)
    for name in (*found, "composite"):
        with pytest.raises(ValidationError, match=r"as Python|data\.mix"):
            rows_of("train", name=name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "name: this key is required"),
        ({"name": "chain_sun"}, "Did you mean 'chain_sum'"),
        ({"name": "chain_sum", "config": {"min_term": 2}}, "Did you mean 'min_terms'"),
        ({"name": "chain_sum", "config": {"min_terms": 0}}, "min_terms must be positive"),
    ],
)
def test_a_wrong_name_or_setting_is_named(options, message):
    with pytest.raises((RewardError, ValidationError), match=message):
        rows_of("train", **options)


def test_another_version_is_refused_with_the_install_command(monkeypatch):
    monkeypatch.setattr(problems, "version", lambda _: "0.2.0")
    with pytest.raises(
        RewardError, match=re.escape("and not 0.2.0. In your clone, run: pip install '.[reasoning-gym]'")
    ):
        Grader(["reasoning_gym"])


def test_a_recipe_trains_on_it_and_its_samples_can_be_graded_again(cli, workshop, tmp_path):
    data = {"task": "reasoning_gym", "options": SUMS | {"train_rows": 8, "test_rows": 2}}
    settings = [f"data={json.dumps(data)}", "rewards=[reasoning_gym]", "model={name: tiny}", "lora=null"]
    folder = train(workshop, tmp_path / "run", *settings, "sampling={max_new_tokens: 16}", verb="sft")
    scored = cli("score", folder / "samples.jsonl", "--reward", "reasoning_gym", "--json")
    assert [row["correct"] for row in scored] == [row["correct"] for row in lines(folder / "samples.jsonl")] != []
