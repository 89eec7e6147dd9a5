import numpy as np
import pytest
import torch

from oracles import PROMPTS, Plain, make_model
from rl_dlm import SamplingConfig, compare_estimators, generate
from rl_dlm.analysis.variance.estimators import RunningVariance
from rl_dlm.analysis.variance.lab import run_lab
from rl_dlm.errors import UserError
from rl_dlm.recipe.load import load_recipe


def test_spread_is_the_sample_variance():
    draws, spread = torch.randn(20, 7, generator=torch.Generator().manual_seed(0)), RunningVariance()
    for draw in draws:
        spread.add(draw)
    assert spread.variance().value == pytest.approx(float(draws.var(0).sum()))


def test_the_labs_intervals_hold_the_enumerated_figures():
    model, prompt = make_model(block_size=2), PROMPTS[1]
    rollouts = generate(model, [prompt], SamplingConfig(max_new_tokens=6, stop_at_eos=False), samples=2)
    names = ["full_block", "random_block", "exact", "mean_field"]
    full, random, exact, other = compare_estimators(model, rollouts, [0, 1], 2, names, repeats=300)

    plain, within, between, gradient_within = Plain(model), 0, 0, 0
    for rollout in rollouts:
        means = []
        for terms in plain.block_terms(prompt, rollout.response_ids):
            chances, values = torch.tensor([term[1] for term in terms]), torch.stack([term[2] for term in terms])
            parts = (
                torch.autograd.grad(value, list(plain.backbone.parameters()), retain_graph=True) for value in values
            )
            gradients = torch.stack([torch.cat([part.flatten() for part in each]) for each in parts])
            means.append(float(chances @ values.detach()))
            within += float(chances @ (values.detach() - means[-1]) ** 2) / 2
            # Each advantage is 0.5^0.5 in size, over 6 tokens and 2 completions.
            gradient_within += float(chances @ (gradients - chances @ gradients).square().sum(1)) * 0.5 / 12**2
        between += 3 * np.var(means) / 2

    def holds(row, name, truth):
        return abs(row[name] - truth) < 1.5 * (row[f"{name}_high"] - row[name])

    assert holds(full, "variance", within) and holds(random, "variance", within + between)
    assert holds(full, "gradient_variance", gradient_within)
    assert holds(full, "bias", 0) and holds(random, "bias", 0) and not holds(other, "bias", 0)
    assert random["variance_between"] == pytest.approx(between, rel=1e-3)
    assert (exact["variance"], exact["cosine"]) == pytest.approx((0, 1), abs=1e-5)
    assert [(row["views"], row["unbiased"]) for row in (full, random, other)] == [(3, True), (3, True), (1, False)]
    assert full["positions"] == 4 / 2 + 4 + 6
    with pytest.raises(UserError, match="whole groups"):
        compare_estimators(model, rollouts, [0, 1], 3)


def test_the_squared_norm_of_the_mean_is_unbiased():
    generator, estimates = torch.Generator().manual_seed(0), []
    for _ in range(400):
        spread = RunningVariance()
        for draw in 0.5 + torch.randn(4, 8, generator=generator):
            spread.add(draw)
        estimates.append(spread.squared_norm_of_mean())
    assert np.mean(estimates) == pytest.approx(8 * 0.5**2, abs=0.25)  # the plain norm of the mean gives 4


def test_the_lab_measures_cached_estimators_against_the_cached_models_elbo(workshop):
    settings = [f"model.name={workshop}/bidirectional", "sampling.max_new_tokens=8", "sampling.steps_per_block=4"]
    recipe = load_recipe(workshop / "recipe.yaml", [*settings, "sampling.cache=dual"])
    names = [{"name": "exact", "cache": "dual"}, "exact", {"name": "trajectory", "cache": "dual"}]
    cached, uncached, trajectory = rows = run_lab(recipe, names, 3, 3)
    assert [row["estimator"] for row in rows] == ["exact_dual", "exact", "trajectory_dual"]
    assert cached["bias"] == uncached["bias"] == 0 and cached["positions"] < uncached["positions"] / 2
    assert trajectory["gradient_variance"] == pytest.approx(0, abs=1e-12) and trajectory["total_gradient_variance"] > 0
    for row in rows:
        assert row["variance_times_seconds"] == pytest.approx(row["total_gradient_variance"] * row["total_seconds"])
    with pytest.raises(UserError, match=r"sampling\.cache is exact"):
        run_lab(load_recipe(workshop / "recipe.yaml", settings), names, 3, 0)
