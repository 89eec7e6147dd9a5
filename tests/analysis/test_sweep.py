"""`rl-dlm sweep`, `compare` and `plot`."""

import json
import shutil
import signal
import time

import psutil
import pytest
from matplotlib.image import imread
from scipy import stats

from rl_dlm.distributed import launch
from runs import faulty, finish, metrics, start, train

SHORT = ["training.max_steps=2"]
RATES = ["--grid", "training.learning_rate=1e-2,0.3"]


@pytest.fixture
def started(monkeypatch):
    """Makes a sweep's runs in this process, and lists their command lines."""
    from rl_dlm.cli.main import app

    commands = []

    def run_command(arguments):
        commands.append(arguments)
        try:
            app(arguments, standalone_mode=False)
        except ValueError:
            return 1, []
        return 0, []

    monkeypatch.setattr(launch, "run_command", run_command)
    return commands


def test_a_sweep_ends_in_paired_intervals_and_its_folder_gives_the_same_table(cli, workshop, tmp_path, started):
    sweep = ["sweep", workshop / "recipe.yaml", *SHORT, "--output-dir", "s"]
    base, other = cli(*sweep, *RATES, "--json")
    slow, fast = (
        [metrics(tmp_path / f"s/learning_rate-{rate}_seed-{seed}")[-1]["eval/reward"] for seed in range(3)]
        for rate in (0.01, 0.3)
    )
    assert (base["arm"], base["last"], other["step"]) == (
        "training.learning_rate=0.01",
        pytest.approx(sum(slow) / 3),
        2,
    )
    assert (other["difference_low"], other["difference_high"]) == pytest.approx(
        stats.ttest_rel(fast, slow).confidence_interval()
    )
    assert imread(tmp_path / "s/sweep.png").std() > 0
    assert cli("compare", "s") == cli(*sweep, *RATES)
    assert len(started) == 6

    (tmp_path / "s/sweep.json").unlink()  # as for runs that were made by hand
    assert cli("compare", "s", "--json") == [base, other]
    swapped = cli("compare", "s", "--baseline", "s/learning_rate-0.3_seed-1", "--json")
    assert swapped[0]["difference"] == pytest.approx(-other["difference"])
    (tmp_path / "s/learning_rate-0.01_seed-1/final").rename(tmp_path / "elsewhere")
    rows = cli("compare", "s", "--metric", "eval_reward", "--metric", "kl", "--json")
    assert [(row["metric"], row["seeds"], row.get("pairs")) for row in rows[1::2]] == [
        ("eval/reward", 3, 2),
        ("kl", 3, 2),
    ]
    assert rows[1]["difference"] == pytest.approx((fast[0] - slow[0] + fast[2] - slow[2]) / 2)

    cli("plot", "s", "--metric", "grad_norm", "--metric", "eval/completion_length", "--output", "p.svg")
    assert all(label in (tmp_path / "p.svg").read_text() for label in ("training grad_norm", "held-out completion_l"))
    assert "Did you mean 'grad_norm'" in cli("plot", "s", "--metric", "gradnorm", code=1)

    del started[:]
    cli(*sweep, "--grid", "training.learning_rate=0.1,0.01", "--seeds", "0,1")
    assert len(started) == 3  # the new value, and the run that lost its end
    for change in ("sampling.temperature=2", "eval.samples=2", "training.max_steps=1"):
        assert f"other settings: {change.partition('=')[0]}" in cli(*sweep, *RATES, change, code=1)
    assert "Did you mean 'entropy'" in cli(*sweep, *RATES, "--seeds", "0,7", "--metric", "entrpy", code=1)
    assert len(started) == 3


def test_a_run_that_was_cut_short_while_it_was_extended_is_not_finished(cli, workshop, tmp_path):
    (tmp_path / "few.csv").write_text("prompt\n31\n41\n")
    settings = [faulty(workshop, 4, "raise"), f"data.eval={tmp_path}/few.csv"]
    train(workshop, tmp_path / "a", *SHORT, *settings)
    (tmp_path / "few.csv").write_text("prompt\n31\n")
    train(workshop, tmp_path / "b", *SHORT, *settings, "training.seed=1")
    assert [row["seeds"] for row in cli("compare", "a", "b", "--json")] == [1, 1]  # their rows differ
    with pytest.raises(ValueError, match="boom"):
        train(workshop, tmp_path / "b", *settings, "training.seed=1", resume=True)
    assert [row["seeds"] for row in cli("compare", "a", "b", "--json")] == [1, 0]


def test_a_sweep_keeps_the_recipe_that_it_checked_and_stops_at_an_edited_input(
    cli, workshop, tmp_path, started, monkeypatch
):
    def edit_and_run(arguments):
        name, old, new = edits.pop(0)
        (own / name).write_text((own / name).read_text().replace(old, new))
        return run_command(arguments)

    own = shutil.copytree(workshop, tmp_path / "own")
    edits = [("recipe.yaml", "0.01", "0.5"), ("rewards.py", "/ 10", "/ 3")]
    run_command = launch.run_command
    monkeypatch.setattr(launch, "run_command", edit_and_run)
    errors = cli("sweep", own / "recipe.yaml", "training.max_steps=1", "--output-dir", "s", code=1)
    assert "rewards.py has changed" in errors and not (tmp_path / "s/seed-2").exists()
    assert metrics(tmp_path / "s/seed-1")[-1]["learning_rate"] == 0.01


def test_a_run_that_fails_leaves_the_others_and_is_tried_again(cli, workshop, started, monkeypatch, capsys):
    sweep = [
        "sweep",
        workshop / "recipe.yaml",
        *SHORT,
        faulty(workshop, 0, "raise"),
        "--seeds",
        "4",
        "--output-dir",
        "s",
    ]
    sweep += ["--grid", "rewards.1.options.step=0,9"]
    assert cli(*sweep, code=1).endswith("s/rewards.1.options.step-0_seed-4\n")
    monkeypatch.setenv("HEALTHY", "1")
    assert cli(*sweep, "--json")[1]["difference"] == 0
    assert len(started) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid", "training.learning_rate=0.1,fast"], "With training.learning_rate=fast"),
        (["--grid", "training.learning_rate=0.1,1e-1"], "would train alike"),
        (["--grid", "training.save_steps=1,2"], "would train alike"),
        (["--grid", "training.seed=1,2"], "Use --seeds"),
        (["--grid", "lora.r=1,2", "lora.r=3"], "given twice"),
        (["--grid", "lora.r"], "takes a key and its values"),
        (["--seeds", "0-4"], "such as 0,1,2"),
        (["--grid", f"lora.r={list(range(1, 400))}"], "the limit is 1,000"),
    ],
)
def test_a_faulty_grid_is_refused_before_any_run(cli, workshop, tmp_path, started, arguments, message):
    assert message in cli("sweep", workshop / "recipe.yaml", *arguments, code=1)
    assert not started and not list(tmp_path.iterdir())


@pytest.mark.processes
def test_a_sweep_that_is_killed_and_started_again_gives_the_same_table(cli, workshop, tmp_path, started):
    sweep = ["sweep", workshop / "recipe.yaml", "training.max_steps=12", *RATES, "--seeds", "0", "--json"]
    process, second = start(*sweep, "--output-dir", tmp_path / "killed"), tmp_path / "killed/learning_rate-0.3_seed-0"
    while not (second / "checkpoint-3").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    children = psutil.Process(process.pid).children()
    process.kill()
    finish(process, -signal.SIGKILL)
    assert not [child for child in psutil.wait_procs(children, 10)[1] if child.status() != "zombie"]
    assert not (second / "final").exists()
    again = start(*sweep, "--output-dir", tmp_path / "killed")
    unbroken = cli(*sweep, "--output-dir", "unbroken")
    output, errors = finish(again)
    assert list(map(json.loads, output.splitlines())) == unbroken
    assert "learning_rate-0.01_seed-0, done" in errors
