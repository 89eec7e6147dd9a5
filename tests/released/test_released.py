"""Both promises to users, held against what each release stored. store.py makes the archives."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from released.store import ROOT, RUNS, public_surface, replace_in_text_files
from rl_dlm import load_model
from rl_dlm.recipe import load_recipe
from rl_dlm.training.from_recipe import run
from rl_dlm.training.run_folder import FORMAT_VERSION
from runs import lines, metrics, weights
from several_runs import continue_runs

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
# The runs whose names start so are resumed in this many processes of their own.
IN_PROCESSES = {"deepspeed-": 1, "two-": 2}
# A method's state became a field of its own subclass of Rollout. Both are still readable on every rollout.
NO_LONGER_ARGUMENTS = {"Rollout(prefix at 11)", "Rollout(path at 12)"}


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    replace_in_text_files(folder, ROOT, str(folder))
    return folder


def copy_to_resume(stored, name):
    """Returns the copy's recipe, and the override that points it at the copy."""
    resumed = shutil.copytree(stored / name, stored / f"{name}-resumed", ignore=shutil.ignore_patterns("final"))
    return resumed / "recipe.yaml", f"training.output_dir={resumed}"


@pytest.mark.parametrize("name", [name for name in RUNS if not name.startswith(tuple(IN_PROCESSES))])
def test_a_stored_run_resumes_with_the_releases_own_updates(stored, name):
    recipe, place = copy_to_resume(stored, name)
    run(load_recipe(recipe, [place]), RUNS[name][0], resume=True)
    assert_resumed_as_released(stored, name)


@pytest.mark.processes
@pytest.mark.parametrize("prefix", IN_PROCESSES)
def test_so_do_those_of_deepspeed_and_of_two_processes(stored, prefix):
    names = [name for name in RUNS if name.startswith(prefix)]
    assert names
    continue_runs(IN_PROCESSES[prefix], [copy_to_resume(stored, name) for name in names])
    for name in names:
        assert_resumed_as_released(stored, name)


def assert_resumed_as_released(stored, name):
    released, resumed = stored / name, stored / f"{name}-resumed"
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


def test_flags_arguments_recipes_and_keys_are_all_still_there(stored):
    now = public_surface()
    for kind, released in json.loads((stored / "public.json").read_text()).items():
        assert set(released) - NO_LONGER_ARGUMENTS <= set(now[kind])
