"""Both promises to users, held against what each release stored. store.py makes the archives."""

import json
import runpy
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from released.store import ROOT, RUNS, public_surface, replace_in_text_files
from rl_dlm import load_model
from rl_dlm.errors import UserError
from rl_dlm.recipe.load import load_recipe, load_recipe_to_evaluate
from rl_dlm.runs.integrity import write_progress
from rl_dlm.runs.layout import FORMAT_VERSION
from rl_dlm.training.from_recipe import run
from runs import lines, metrics, weights
from several_runs import continue_runs

NEW_IN_FORMAT_2 = ["bidirectional", "ahead", "two-ahead"]
# By release, the runs that its archive holds.
STORED = {"ae7e6fa": [name for name in RUNS if name not in NEW_IN_FORMAT_2], "c316e64": ["lora", *NEW_IN_FORMAT_2]}
# The runs whose names start so are resumed in this many processes of their own.
IN_PROCESSES = {"deepspeed-": 1, "two-": 2}
# A method's state is a field of its own subclass of Rollout.
NO_LONGER_ARGUMENTS = {"Rollout(prefix at 11)", "Rollout(path at 12)"}


@pytest.fixture(scope="module")
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    replace_in_text_files(folder, ROOT, str(folder))
    for file in folder.glob("*/checkpoint-*/progress.json"):  # the paths have changed, and so have the checksums
        if "checksums" in (progress := json.loads(file.read_text())):
            file.unlink()
            write_progress(file.parent, {key: value for key, value in progress.items() if key != "checksum"})
    return folder


def copy_to_resume(stored, name):
    """Returns the copy's recipe, and the override that points it at the copy."""
    resumed = shutil.copytree(stored / name, stored / f"{name}-resumed", ignore=shutil.ignore_patterns("final"))
    return resumed / "recipe.yaml", f"training.output_dir={resumed}"


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        (release, name)
        for release, names in STORED.items()
        for name in names
        if not name.startswith(tuple(IN_PROCESSES))
    ],
    indirect=["stored"],
)
def test_a_stored_run_resumes_with_the_releases_own_updates(stored, name):
    recipe, place = copy_to_resume(stored, name)
    run(load_recipe(recipe, [place]), RUNS[name][0], resume=True)
    assert_resumed_as_released(stored, name)


@pytest.mark.parametrize(("stored", "name"), [("ae7e6fa", "lora"), ("c316e64", "ahead")], indirect=["stored"])
def test_a_fork_of_a_stored_run_makes_the_releases_own_updates(stored, name):
    recipe = load_recipe(stored / name / "recipe.yaml", [f"training.output_dir={stored}/{name}-fork"])
    run(recipe, "train", resume_from=stored / name / "checkpoint-1")
    assert_resumed_as_released(stored, name, "fork")


@pytest.mark.processes
@pytest.mark.parametrize(
    ("stored", "prefix"), [("ae7e6fa", "deepspeed-"), ("ae7e6fa", "two-"), ("c316e64", "two-")], indirect=["stored"]
)
def test_so_do_those_of_deepspeed_and_of_two_processes(stored, prefix):
    names = [name for name in RUNS if name.startswith(prefix) and (stored / name).exists()]
    assert names
    continue_runs(IN_PROCESSES[prefix], [copy_to_resume(stored, name) for name in names])
    for name in names:
        assert_resumed_as_released(stored, name)


@pytest.mark.parametrize("stored", ["c316e64"], indirect=True)
@pytest.mark.parametrize("name", ["lora", "bidirectional", "ahead"])
def test_a_new_run_with_the_same_settings_makes_the_releases_own_updates(stored, name):
    run(load_recipe(stored / name / "recipe.yaml", [f"training.output_dir={stored}/{name}-again"]), "train")
    assert_resumed_as_released(stored, name, "again")


@pytest.mark.parametrize("stored", ["c316e64"], indirect=True)
def test_a_script_resumes_its_run_and_the_commands_read_it(stored, monkeypatch):
    recipe, _ = copy_to_resume(stored, "script")
    monkeypatch.chdir(stored)
    monkeypatch.syspath_prepend(stored)
    monkeypatch.setattr("sys.argv", ["script.py", "script-resumed"])
    runpy.run_path("script.py")
    assert_resumed_as_released(stored, "script")
    for each in (stored / "script/recipe.yaml", recipe):  # in the earlier layout, and in today's
        with pytest.raises(UserError, match="another process cannot load"):
            load_recipe_to_evaluate(str(each), [])
        loaded = load_recipe_to_evaluate(str(each), ["rewards=[rewards.py:digits]"])
        assert (loaded.data.eval, loaded.model.block_size) == (str(each.with_name("eval_rows.jsonl")), 4)
    Path("script.py").write_text(Path("script.py").read_text().replace("[2, 1]", "[3, 1]"))
    with pytest.raises(UserError, match=r"rewards\.0\.weight: 2\.0 -> 3\.0"):
        runpy.run_path("script.py")


def assert_resumed_as_released(stored, name, suffix="resumed"):
    released, resumed = stored / name, stored / f"{name}-{suffix}"
    first, expected = weights(released / "checkpoint-1"), weights(released / "final")
    assert max(float((first[key] - expected[key]).abs().max()) for key in expected) > 1e-3
    torch.testing.assert_close(weights(resumed / "final"), expected, atol=2e-5, rtol=0)
    logged = metrics(released)
    if name.startswith("deepspeed-"):  # where DeepSpeed owns the schedule, the release logged the next step's rate
        for step in (4, 3, 2):
            logged[step]["learning_rate"] = logged[step - 1]["learning_rate"]
    as_logged = [{key: line[key] for key in old} for line, old in zip(metrics(resumed), logged, strict=True)]
    assert as_logged == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in logged]
    samples = zip(lines(resumed / "samples.jsonl"), lines(released / "samples.jsonl"), strict=True)
    assert all(old.items() <= new.items() for new, old in samples)
    assert json.loads((resumed / "run.json").read_text()) == {"format_version": FORMAT_VERSION}
    assert load_model(released / "checkpoint-1").logits([[1, 2]]).isfinite().all()


@pytest.mark.parametrize("stored", STORED, indirect=True)
def test_flags_arguments_recipes_and_keys_are_all_still_there(stored):
    now = public_surface()
    for kind, released in json.loads((stored / "public.json").read_text()).items():
        # No caller can depend on the place of `**others`.
        assert {each for each in released if "(others at" not in each} - NO_LONGER_ARGUMENTS <= set(now[kind])
