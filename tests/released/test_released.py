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
from runs import finish, lines, metrics, start, weights

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
# A method's state became a field of its own subclass of Rollout. Both are still readable on every rollout.
NO_LONGER_ARGUMENTS = {"Rollout(prefix at 11)", "Rollout(path at 12)"}


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    replace_in_text_files(folder, ROOT, str(folder))
    return folder


def needs_a_process(name):
    return pytest.param(name, marks=[pytest.mark.processes] * name.startswith(("two-", "deepspeed-warmup")))


@pytest.mark.parametrize("name", list(map(needs_a_process, RUNS)))
def test_a_stored_run_resumes_with_the_releases_own_updates(stored, name):
    released, (verb, *settings) = stored / name, RUNS[name]
    resumed = shutil.copytree(released, stored / f"{name}-resumed", ignore=shutil.ignore_patterns("final"))
    recipe, place = resumed / "recipe.yaml", f"training.output_dir={resumed}"
    if name.startswith(("two-", "deepspeed-")):
        finish(start(verb, recipe, place, "--resume", *(each for each in settings if each.startswith("--"))))
    else:
        run(load_recipe(recipe, [place]), verb, resume=True)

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
