"""The manual: its links, its completeness, and its commands."""

import inspect
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

from rl_dlm.data.tasks.table import TASKS
from rl_dlm.estimators.config import ESTIMATORS
from rl_dlm.recipe.load import bundled_names, load_recipe
from rl_dlm.training.from_recipe import run
from runs import lines, train

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
GENERATOR = runpy.run_path(str(ROOT / "docs/make_reference.py"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[ROOT / page], re.DOTALL)


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def undocumented(names):
    spans = {span for text in PAGES.values() for span in re.findall(r"`([^`\n]+)`", prose(text))}
    return sorted(set(names) - {word for span in spans for word in re.findall(r"[\w/-]+", span)})


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page, text in PAGES.items():
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(text)):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            headings = re.findall(r"^#+ .*", prose(PAGES.get(target, "")), re.MULTILINE)
            if not target.exists() or (anchor and anchor not in map(GENERATOR["anchor"], headings)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[ROOT / "README.md"]))
    assert linked == {path.name for path in ROOT.glob("docs/*.md")}


def test_the_reference_is_current():
    assert PAGES[ROOT / "docs/reference.md"] == GENERATOR["reference"](), "run `make docs`"


def test_every_recipe_task_and_estimator_is_in_the_manual():
    options = [name for each in ESTIMATORS.values() for name in list(inspect.signature(each.function).parameters)[2:]]
    assert undocumented([*bundled_names(), *TASKS, *ESTIMATORS, *options]) == []


def test_every_metric_of_a_run_is_in_the_manual(workshop, tmp_path):
    settings = ["training.batches_ahead=1", "objective.kl_weight=0.1", "training.max_steps=2"]
    logged = {key for line in lines(train(workshop, tmp_path, *settings) / "metrics.jsonl") for key in line}
    assert len(logged) > 25
    assert undocumented(key.removeprefix("eval/").replace("digits", "NAME") for key in logged) == []


def test_the_readmes_recipe_and_program_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = ["training.max_steps=2", "data.max_eval_rows=4"]
    run(load_recipe("sudoku-tiny-sft", [*short, "training.output_dir=runs/demo/warm-start"]), "sft")
    (tmp_path / "recipe.yaml").write_text(*blocks("README.md", "yaml"))
    assert (run(load_recipe("recipe.yaml", short), "train") / "final").is_dir()
    exec(*blocks("README.md", "python"), {})
    rewards = [line["reward"] for line in lines(tmp_path / "runs/ones/metrics.jsonl")]
    assert rewards[-1] > rewards[0]


@pytest.mark.processes
def test_the_tutorial_runs_as_written(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = "\n".join(["set -euo pipefail", *blocks("docs/tutorial.md", "bash")])
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, *_, last = [
        line["eval/accuracy"] for line in lines(tmp_path / "runs/rl/metrics.jsonl") if "eval/rows" in line
    ]
    assert first < 0.2 and last > 0.9
    assert done.stdout.splitlines()[-1] == "31372330"
    assert len(json.loads((tmp_path / "runs/variance/variance.json").read_text())) == 2
    assert all((tmp_path / f"runs/sweep/sweep.{suffix}").is_file() for suffix in ("png", "pdf", "csv", "tex"))
    assert (tmp_path / "runs/rl/report.html").is_file()


@pytest.mark.processes
def test_the_demo_leaves_its_files_and_the_rescue_runs_as_written_from_its_model(cli, tmp_path, monkeypatch, caplog):
    demo, short = (
        tmp_path / "runs/demo",
        ["training.max_steps=2", "training.prompts_per_step=4", "data.max_eval_rows=40"],
    )
    (summary,) = cli("demo", "--json", *short)
    assert summary == json.loads((demo / "summary.json").read_text())
    assert (summary["before"], summary["n"]) == (lines(demo / "rl/metrics.jsonl")[0]["eval/accuracy"], 40)
    assert summary["before"] > 0.2
    assert imread(demo / "learning-curve.png").std() > 0
    assert "--overwrite" in cli("demo", code=1)

    hot, fork, *others = "".join(blocks("docs/steering.md", "bash")).replace("\\\n", "").splitlines()
    cli(*shlex.split(hot)[1:])
    (line,) = (message for message in caplog.messages if message.startswith("At step"))
    step = re.search(r"is collapsing: .* The last good checkpoint is checkpoint-(\d+)\. ", line)[1]
    commands = [command.replace("-20", f"-{step}") for command in (fork, *others)]
    assert line.endswith(f"Go on with: {commands[0]}")
    for command in commands:
        cli(*shlex.split(command)[1:])
    (named,) = cli("eval", "runs/hot/recipe.yaml", f"model.name=runs/hot/checkpoint-{step}", "--json")
    collapsed, rescued = (row["last"] for row in cli("compare", "runs/hot", f"runs/hot-from-{step}", "--json"))
    assert collapsed < 0.2 < named["accuracy"] < rescued
    assert all(
        (tmp_path / name).is_file() for name in ("rescue.pdf", "rescue.tex", f"runs/hot-from-{step}/report.html")
    )

    exec(*blocks("docs/distillation.md", "python"), {})
    assert lines(tmp_path / "runs/distilled/metrics.jsonl")[-1]["teacher_divergence"] > 0

    monkeypatch.chdir(demo / "rl")
    base, trained = cli("eval", "../recipe.yaml", "--trained", "final", "--json")
    assert (base["accuracy"], trained["accuracy"]) == (summary["before"], summary["after"])
    scored = cli("score", trained["generations"], "--reward", "sudoku", "--json")
    assert sum(row["correct"] for row in scored) / 40 == summary["after"]
