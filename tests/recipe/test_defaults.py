"""What a run does with nothing set, and that a stored run keeps the defaults that it started with."""

import json
import shutil

import pytest
import yaml

from oracles import make_model
from rl_dlm.analysis.sweep import plan
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.recipe.evaluation import EvalConfig
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.sampling import SamplingConfig
from runs import assert_same_run, lines, metrics, train, trainer_for

PAIR = {"views": 2, "mirrored": True, "focus": 0.4}
# What format 2 did with nothing set.
EARLIER = {
    "sampling": {"order": "confidence"},
    "estimator": {"name": "full_block", "cache": "exact", "any_order": True},
    "eval": {"sampling": {"temperature": 1.0}},
}


def test_the_shortest_runs_warn_of_nothing(workshop, tmp_path, caplog):
    trainer_for(tmp_path / "python").train()
    stored = yaml.safe_load((train(workshop, tmp_path / "yaml") / "recipe.yaml").read_text())
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    assert stored["sampling"]["order"] == "tempered"
    assert stored["estimator"] == {
        "name": "full_block",
        "shared": True,
        "cache": "exact",
        "any_order": False,
        "options": PAIR,
    }


@pytest.mark.parametrize(
    ("given", "label"),
    [
        ({}, "full_block_views2_mirrored_focus0.4_shared_dual"),
        ({"cache": "exact", "shared": False}, "full_block_views2_mirrored_focus0.4"),
        ({"options": {"views": 3}}, "full_block_views3_focus0.4_shared_dual"),
        ({"options": {"focus": 0}}, "full_block_views2_mirrored_shared_dual"),
        ("full_block", "full_block_dual"),
        ("trajectory", "trajectory_dual"),
    ],
)
def test_rl_fills_in_only_what_is_not_given(given, label):
    assert EstimatorConfig.model_validate(given).for_rl("dual").label == label


@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_a_cached_sampler_is_scored_on_policy_with_nothing_set(workshop, tmp_path, cache, caplog):
    run = train(workshop, tmp_path, f"model.name={workshop}/bidirectional", f"sampling.cache={cache}")
    steps = [line for line in metrics(run) if "sampler_gap" in line]
    assert max(line["sampler_gap"] for line in steps) < 1e-4 < max(line["cache_gap"] for line in steps)
    assert "off-policy" not in caplog.text


@pytest.mark.parametrize("order", ["tempered", "random"])
def test_evaluation_is_greedy_unless_asked(workshop, tmp_path, order):
    def first_evaluation(seed, *more):
        settings = [f"sampling.order={order}", f"training.seed={seed}", "training.max_steps=1", *more]
        samples = lines(train(workshop, tmp_path / f"{seed}{more}", *settings) / "samples.jsonl")
        return [sample["completion"] for sample in samples if sample["step"] == 0]

    assert first_evaluation(0) == first_evaluation(1)
    assert first_evaluation(0, "eval.sampling.temperature=1") != first_evaluation(1, "eval.sampling.temperature=1")


@pytest.mark.parametrize("asked", [{"samples": 4}, {"sampling": {"top_p": 0.5}}, {"sampling": {"top_k": 2}}])
def test_asking_for_draws_keeps_the_training_sampler(asked):
    sampling = EvalConfig(**asked).sampling_over(SamplingConfig(temperature=0.7, order="random"))
    assert (sampling.temperature, sampling.order) == (0.7, "random")


def test_a_sampler_that_is_at_temperature_0_keeps_its_order():
    assert EvalConfig().sampling_over(SamplingConfig(temperature=0, order="random")).order == "random"


def test_the_order_temperature_goes_with_its_order():
    tempered = SamplingConfig(order_temperature=0.5)
    assert EvalConfig(sampling={"order": "entropy"}).sampling_over(tempered).order == "entropy"
    with pytest.raises(ValueError, match="belongs to order: tempered"):
        SamplingConfig(order="random", order_temperature=0.5)


def as_format_2(unbroken, folder):
    """Copies a run's first checkpoint, with the recipe that format 2 would have stored for it."""
    shutil.copytree(unbroken, folder, ignore=shutil.ignore_patterns("final", "checkpoint-[2-9]"))
    recipe = yaml.safe_load((folder / "recipe.yaml").read_text())
    del recipe["estimator"]["any_order"], recipe["sampling"]["order_temperature"]
    recipe["eval"]["sampling"] = {}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (folder / "run.json").write_text(json.dumps({"format_version": 2}))
    return folder


@pytest.mark.parametrize(
    "settings", [["model.logit_shift=true"], ["model.name={workshop}/bidirectional", "sampling.cache=dual"]]
)
def test_a_recipe_that_left_the_defaults_alone_resumes_with_its_runs_own(workshop, tmp_path, settings):
    settings = [text.format(workshop=workshop) for text in settings]
    earlier = [f"{name}.{key}={json.dumps(value)}" for name, keys in EARLIER.items() for key, value in keys.items()]
    unbroken = train(workshop, tmp_path / "unbroken", *settings, *earlier)
    folder = as_format_2(unbroken, tmp_path / "resumed")
    assert load_recipe(folder / "recipe.yaml").estimator.any_order
    with pytest.raises(UserError, match=r"sampling\.order: 'confidence' -> 'tempered'"):
        train(workshop, folder, *settings, "sampling.order=tempered", resume=True)
    assert_same_run(train(workshop, folder, *settings, resume=True), unbroken)
    for name in ("final", "checkpoint-4", "checkpoint-3"):  # and again, now that the folder has today's format
        shutil.rmtree(folder / name)
    assert_same_run(train(workshop, folder, *settings, resume=True), unbroken)


@pytest.mark.parametrize(("kind", "cache"), [("block_causal_shifted", "exact"), ("bidirectional", "dual")])
def test_so_does_a_program(tmp_path, kind, cache):
    def trainer(folder, sampling=(), **settings):
        sampling = {"cache": cache, **dict(sampling)}
        return trainer_for(
            folder, make_model(kind), sampling=sampling, max_steps=3, save_steps=1, held_out=True, **settings
        )

    trainer(tmp_path / "unbroken", **EARLIER).train()
    folder = as_format_2(tmp_path / "unbroken", tmp_path / "resumed")
    trainer(folder).train(resume_from_checkpoint=True)
    assert_same_run(folder, tmp_path / "unbroken")


@pytest.mark.parametrize("options", [{}, {"views": 2}])
def test_options_that_name_no_estimator_are_not_filled_up_on_a_resume(tmp_path, options):
    def trainer(folder, **settings):
        return trainer_for(folder, max_steps=2, save_steps=1, **settings)

    trainer(tmp_path / "unbroken", **EARLIER | {"estimator": EARLIER["estimator"] | {"options": options}}).train()
    folder = as_format_2(tmp_path / "unbroken", tmp_path / "resumed")
    with pytest.raises(UserError, match="stratified"):
        trainer(folder, estimator={"options": {"stratified": True}}).train(resume_from_checkpoint=True)
    trainer(folder, estimator={"options": options}).train(resume_from_checkpoint=True)
    assert_same_run(folder, tmp_path / "unbroken")


def test_a_sweep_gives_an_arms_new_seeds_the_defaults_of_its_earlier_ones(workshop, tmp_path):
    def planned(folder, seeds):
        grid = [("estimator.name", ["full_block", "trajectory"])]
        return plan(str(workshop / "recipe.yaml"), "train", [], grid, seeds, tmp_path / folder)

    for run, any_order in zip(planned("sweep", [0]), ("true", "false"), strict=True):
        earlier = [run.arm, "sampling.order=confidence", f"estimator.any_order={any_order}"]
        as_format_2(train(workshop, tmp_path / any_order, *earlier), run.folder)
    recipes = [run.recipe for run in planned("sweep", [0, 1])]
    assert [recipe.estimator.any_order for recipe in recipes] == [True, False] * 2
    assert {(each.sampling.order, each.eval.sampling["temperature"]) for each in recipes} == {("confidence", 1)}
    assert planned("new", [0])[0].recipe.sampling.order == "tempered"
