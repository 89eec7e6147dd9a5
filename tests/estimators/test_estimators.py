from collections import defaultdict
from dataclasses import replace
from itertools import combinations
from math import comb

import numpy as np
import pytest
import torch

from oracles import MASK, PROMPTS, Plain, gradient, make_model
from rl_dlm import estimate_log_likelihood
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group

SPEC = make_model(block_size=3).spec


def response(tokens=(1, 2, 3, 4, 5), uncertainty=(0.9, 0.0, 0.1, 0.5, 0.0), steps=(1, 0, 4, 2, 3)):
    """After one prompt token, its blocks are the positions 1-2 and 3-5."""
    return Response(
        SPEC, np.array([7, *tokens]), 1, 3, 1 + len(tokens), np.array([-1, *steps]), np.array([0, *uncertainty])
    )


def draw(count, **config):
    return [plan.views for plan in plan_group(EstimatorConfig(**config), [response()] * count, (0, 0, 0))]


def masked(view):
    return tuple(np.flatnonzero(view.ids == MASK) + view.start)


def assert_mean_weights(plans, expected):
    """An estimate is linear in its views' scores, so right mean weights make value and gradient unbiased."""
    weights = defaultdict(lambda: np.zeros(len(plans)))
    for index, views in enumerate(plans):
        for view in views:
            assert sorted(view.scored) == list(masked(view))
            assert np.ptp(view.weights) == 0
            weights[masked(view)][index] += view.weights[0]
    assert weights.keys() == expected.keys()
    for mask, values in weights.items():
        assert abs(values.mean() - expected[mask]) <= 4 * values.std() / len(plans) ** 0.5 + 1e-9, mask


def masks_of(positions):
    return [mask for size in range(1, len(positions) + 1) for mask in combinations(positions, size)]


def elbo_weights(*blocks):
    return {mask: 1 / len(b) / comb(len(b), len(mask)) * len(b) / len(mask) for b in blocks for mask in masks_of(b)}


@pytest.mark.parametrize("kind", ["block_causal", "block_causal_shifted", "bidirectional"])
def test_value_gradient_and_variance_against_enumeration(kind):
    model, prompt, completion, draws = make_model(kind, 3), PROMPTS[0], [1, 2, 3, 4, 5, 6, 7], 1600
    plain = Plain(model)
    terms = plain.block_terms(prompt, completion)
    means = [sum(chance * value for _, chance, value in block) for block in terms]
    within = np.mean([sum(c * (v - m).item() ** 2 for _, c, v in block) for block, m in zip(terms, means, strict=True)])
    between, count = np.var([mean.item() for mean in means]), len(terms)
    exact_gradient = gradient(sum(means), plain.backbone)
    assert between > within / 2

    for name, variance in (("full_block", count * within), ("random_block", count * (within + between))):
        values, gradients = [], []
        for seed in range(8):
            estimates = estimate_log_likelihood(
                model, [prompt] * (draws // 8), [completion] * (draws // 8), name, seed=seed
            )
            values += estimates.tolist()
            gradients.append(gradient(estimates.mean(), model.backbone))
        assert np.mean(values) == pytest.approx(sum(means).item(), abs=4 * (variance / draws) ** 0.5)
        assert np.var(values) == pytest.approx(variance, rel=0.15)
        gradients = torch.stack(gradients)
        error, noise = (gradients.mean(0) - exact_gradient).square().sum(), gradients.var(0).sum() / 8
        assert error < 3 * noise < 0.01 * exact_gradient.square().sum()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("full_block", {}),
        ("full_block", {"views": 3, "stratified": True}),
        ("full_block", {"views": 2, "mirrored": True}),
        ("full_block", {"focus": 0.8}),
        ("full_block", {"views": 2, "mirrored": True, "stratified": True, "focus": 0.7}),
        ("random_block", {"views": 2}),
        ("exact", {}),
    ],
)
def test_block_estimators_are_unbiased(name, options):
    assert_mean_weights(
        draw(5 if name == "exact" else 2500, name=name, options=options), elbo_weights((1, 2), (3, 4, 5))
    )


def test_shared_masks_are_the_same_and_unbiased_in_responses_of_any_length():
    config = EstimatorConfig(shared=True, options={"views": 2, "mirrored": True, "stratified": True, "focus": 0.7})
    group = [response(), response((8, 9), (0.0, 0.6), (0, 1))]
    draws = [plan_group(config, group, (0, step, 0)) for step in range(1500)]
    assert all(list(map(masked, long.views[:2])) == list(map(masked, short.views)) for long, short in draws)
    assert_mean_weights([long.views for long, _ in draws], elbo_weights((1, 2), (3, 4, 5)))


def test_a_mirrored_pair_covers_its_block_and_overlaps_in_one_token():
    for views in draw(50, options={"views": 2, "mirrored": True}):
        first, second = (set(masked(view)) for view in views[2:])
        assert first | second == {3, 4, 5}
        assert len(first & second) == 1


@pytest.mark.parametrize("options", [{}, {"draws": 2, "complementary": True}])
def test_sequence_is_the_elbo_of_one_block(options):
    assert_mean_weights(draw(4000, name="sequence", options=options), elbo_weights((1, 2, 3, 4, 5)))


def test_quadrature_weighs_two_rates():
    rates = (0.5 - 3**0.5 / 6, 0.5 + 3**0.5 / 6)
    masks = masks_of(range(1, 6))
    expected = {m: sum(0.5 / t * t ** len(m) * (1 - t) ** (5 - len(m)) for t in rates) for m in masks}
    assert_mean_weights(draw(4000, name="quadrature"), expected)


def test_coupled_masks_everything_then_a_mask_and_its_complement():
    plans = [views for views in draw(100, name="coupled") if len(views) == 3]
    assert len(plans) > 60
    for everything, mask, complement in plans:
        assert (masked(everything), everything.weights[0]) == ((1, 2, 3, 4, 5), 0.5)
        assert sorted(masked(mask) + masked(complement)) == [1, 2, 3, 4, 5]
        assert 0.2 <= 0.5 / mask.weights[0] <= 0.8
        assert 0.5 / mask.weights[0] + 0.5 / complement.weights[0] == pytest.approx(1)


def test_mean_field_scores_a_fully_masked_response_under_a_noised_prompt():
    views = [view for (view,) in draw(2000, name="mean_field")]
    assert all(view.scored.tolist() == [1, 2, 3, 4, 5] and (view.weights == 1).all() for view in views)
    assert np.mean([0 in masked(view) for view in views]) == pytest.approx(0.15, abs=0.03)


def test_spg_takes_blocks_without_replacement_and_averages_over_masked_tokens():
    for views in draw(50, name="spg_block", options={"context_noise": 0}):
        early, late = sorted(map(masked, views))
        assert early[0] <= 2 < late[0]
        assert early[-3:] == (3, 4, 5)
        assert [view.weights.sum() for view in views] == pytest.approx([2.5, 2.5])


def test_merged_steps_score_from_the_first_ones_state():
    (views,) = draw(1, name="trajectory", options={"merge": 2})
    assert [(masked(view), view.scored.tolist()) for view in views] == [
        ((1, 2), [1, 2]),
        ((3, 4, 5), [4, 5]),
        ((3,), [3]),
    ]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_uniform_subset_of_the_steps_is_unbiased(steps):
    ((*every,),), plans = draw(1, name="trajectory"), draw(3000, name="trajectory", options={"steps": steps})
    assert {len(views) for views in plans} == {2 * steps}
    for view in every:
        weights = np.array([sum(v.weights[0] for v in views if masked(v) == masked(view)) for views in plans])
        assert abs(weights.mean() - 1) <= 4 * weights.std() / len(plans) ** 0.5


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("entropies", [(2.0, 0.0, 0.1, 0.0, 1.0), (0.0,) * 5])
def test_steps_drawn_by_entropy_are_unbiased_and_favour_the_uncertain(steps, entropies):
    group = [replace(response(), entropies=np.array(entropies))] * 4000
    config = EstimatorConfig(name="trajectory", options={"steps": steps, "by_entropy": True})
    weights = np.zeros((len(group), 6))
    for row, plan in zip(weights, plan_group(config, group, (0, 0, 0)), strict=True):
        assert 2 <= len(plan.views) <= 2 * steps
        for view in plan.views:
            assert not row[view.scored].any()
            row[view.scored] = view.weights
    assert (abs(weights.mean(0) - 1) <= 4 * weights.std(0) / len(group) ** 0.5)[1:].all()
    assert not any(entropies) or (weights[:, 5] > 0).mean() > 5 * (weights[:, 4] > 0).mean()


@pytest.mark.parametrize(("steps", "scored"), [(1, [1, 4]), (2, [2, 1, 4, 3]), (9, [2, 1, 4, 5, 3])])
def test_the_most_uncertain_steps_of_each_block_are_kept_as_they_are(steps, scored):
    (views,) = draw(1, name="trajectory", options={"steps": steps, "most_uncertain": True})
    assert [(*view.scored, *view.weights) for view in views] == [(position, 1) for position in scored]


def test_a_users_estimator_plugs_in_with_options_and_is_checked(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def ends(response, rng, weight: float = 1.0):\n"
        "    return [response.view(block[-1:], weight) for block in response.blocks]\n"
        "def leaks(response, rng):\n"
        "    return [response.view([1], 1.0, scored=[2])]\n"
    )
    (views,) = draw(1, name=f"{tmp_path}/mine.py:ends", options={"weight": 3})
    assert [(masked(view), view.weights[0]) for view in views] == [((2,), 3), ((5,), 3)]
    with pytest.raises(ValueError, match="Did you mean 'weight'"):
        draw(1, name=f"{tmp_path}/mine.py:ends", options={"wieght": 3})
    with pytest.raises(UserError, match="not a masked response token"):
        draw(1, name=f"{tmp_path}/mine.py:leaks")
