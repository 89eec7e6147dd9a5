"""Scoring through the sampler's `dual` and `prefix` caches."""

from itertools import product

import numpy as np
import pytest
import torch

from oracles import MASK, PROMPTS, STOP, PlainCached, gradient, make_model
from rl_dlm import SamplingConfig, estimate_log_likelihood, generate
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.errors import UserError
from rl_dlm.estimators.chunking import chunk, count_positions
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.packing import cached
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.models.activation_checkpointing import checkpoint_activations

every_cache = pytest.mark.parametrize(
    ("kind", "cache"), list(product(["bidirectional", "bidirectional_shifted"], ["dual", "prefix"]))
)


def sample(model, cache, prompts=PROMPTS, samples=3, **settings):
    config = SamplingConfig(**{"max_new_tokens": 14, "order": "random", "cache": cache} | settings)
    return generate(model, prompts, config, samples)


def likelihood(model, rollouts, estimator="trajectory", **settings):
    return estimate_log_likelihood(model, [each.prompt_ids for each in rollouts], rollouts, estimator, **settings)


def plans_of(model, rollouts, **estimator):
    responses = [Response.from_rollout(model.spec, rollout) for rollout in rollouts]
    return plan_group(EstimatorConfig(**estimator), responses, (0, 0, 0))


@every_cache
@pytest.mark.parametrize(
    "settings", [{}, {"order": "top_probability", "steps_per_block": 3}, {"threshold": 0.25, "batch_size": 4}]
)
def test_the_trajectory_is_what_the_sampler_drew_from(kind, cache, settings):
    model = make_model(kind)
    rollouts = sample(model, cache, temperature=0.8, **settings)
    assert len({len(rollout.response_ids) for rollout in rollouts}) > 1  # some stop early
    drawn = [sum(rollout.log_probs) for rollout in rollouts]
    assert likelihood(model, rollouts, temperature=0.8, cache=cache).tolist() == pytest.approx(drawn, abs=1e-4)
    assert likelihood(model, rollouts, temperature=0.8).tolist() != pytest.approx(drawn, abs=0.1)


@every_cache
def test_the_gradient_matches_finite_differences_through_the_cached_keys_and_values(kind, cache):
    model = make_model(kind)
    rollouts = sample(model, cache, PROMPTS[1:3], stop_at_eos=False)
    model.double()
    # Token 7 stands in the prompt alone, so past a block's first step it acts only through the cache.
    rollouts = [each for each in sample(model, cache, [[7, 3, 1]], 12) if 7 not in each.response_ids][:2] + rollouts
    plans = plans_of(model, rollouts, name="trajectory", cache=cache)
    later_steps = [type(plan)(plan.response, [v for v in plan.views if (v.ids != MASK).any()]) for plan in plans[:2]]
    table, generator = model.backbone.get_input_embeddings().weight, torch.Generator().manual_seed(0)
    only_token_7 = (torch.arange(len(table)) == 7)[:, None]
    for scored, parameters, mask in [(plans, list(model.parameters()), 1), (later_steps, [table], only_token_7)]:
        direction = [torch.randn(each.shape, generator=generator, dtype=each.dtype) * mask for each in parameters]
        gradients = torch.autograd.grad(Scorer(model)(scored).total().sum(), parameters)
        slope, sides = sum((g * d).sum() for g, d in zip(gradients, direction, strict=True)).item(), []
        with torch.no_grad():
            for step in (1e-4, -2e-4, 1e-4):
                torch._foreach_add_(parameters, direction, alpha=step)
                sides.append(Scorer(model)(scored).log_probs.double().sum().item())
        assert abs(slope) > 1
        assert slope == pytest.approx((sides[0] - sides[1]) / 2e-4, rel=5e-3)


@every_cache
def test_exact_is_the_enumerated_elbo_of_the_cached_model_and_the_others_are_unbiased(kind, cache):
    model, prompt, response = make_model(kind, block_size=3), [4, 1, 5], [2, 7, 1, 8, STOP, 8]
    plain, settings = PlainCached(model, cache), {"max_new_tokens": 8, "cache": cache}
    elbo = plain.elbo(prompt, response, canvas=8)
    (exact,) = estimate_log_likelihood(model, [prompt], [response], "exact", **settings)
    assert exact.item() == pytest.approx(elbo.item(), abs=1e-4)
    assert gradient(exact, model.backbone) == pytest.approx(gradient(elbo, plain.backbone), abs=2e-4)
    (uncached,) = estimate_log_likelihood(model, [prompt], [response], "exact", max_new_tokens=8)
    for estimator in ("full_block", {"options": {"views": 2, "mirrored": True}}, "random_block"):
        with torch.no_grad():
            draws = estimate_log_likelihood(model, [prompt] * 1500, [response] * 1500, estimator, **settings)
        assert abs(draws.mean() - elbo) < 3.5 * draws.std() / 1500**0.5
    assert abs(uncached - elbo) > 0.01


@every_cache
@pytest.mark.parametrize("seed", range(3))
def test_scores_and_gradients_do_not_depend_on_chunks_tiles_or_checkpointing(kind, cache, seed, monkeypatch):
    model, rng = make_model(kind, block_size=int(3 + seed)), np.random.default_rng(seed)
    plain = PlainCached(model, cache)
    monkeypatch.setattr(cached, "TILE_QUERIES", int(rng.integers(4, 30)))
    rollouts = sample(model, cache, PROMPTS[seed : seed + 2], 2, max_new_tokens=11)
    plans = plans_of(model, rollouts, name="random_block", cache=cache, options={"views": 3})
    expected = sum(
        view.weights[0]
        * plain.view_score(
            each.prompt_ids,
            each.response_ids,
            list(range(view.start, view.start + len(view.ids))),
            view.scored.tolist(),
            canvas=11,
        )
        for each, plan in zip(rollouts, plans, strict=True)
        for view in plan.views
    )
    if seed:
        checkpoint_activations(model.backbone)
        model.train()
    for limit in (1, int(rng.integers(30, 120)), 10_000):
        total = Scorer(model, positions_per_pass=limit)(plans).total().sum()
        assert total.item() == pytest.approx(expected.item(), abs=1e-3)
        assert gradient(total, model.backbone) == pytest.approx(gradient(expected, plain.backbone), abs=2e-3)


@pytest.mark.parametrize(("kind", "window"), [("bidirectional", 4), ("bidirectional_shifted", 5)])
def test_sampler_and_scorer_run_only_the_positions_that_the_cache_needs(kind, window):
    model, canvas, mlp_positions = make_model(kind), 4 + 16, []
    activation = model.backbone.model.layers[-1].mlp.act_fn
    activation.forward = lambda gate: mlp_positions.append(gate.shape[-2]) or torch.nn.functional.silu(gate)
    with counting_positions(model) as (body, head):
        rollouts = sample(model, "dual", PROMPTS[1:2], 6, max_new_tokens=16)
    blocks = sum(len(rollout.response_ids) for rollout in rollouts) // 4
    assert 6 < blocks < 24
    # A first step is the refresh pass, the group shares the first of those, and nothing follows a stop token's block.
    positions = blocks * (canvas + 3 * window) - 5 * canvas
    assert sum(body) == positions and sum(head) == sum(mlp_positions) == 4 * blocks
    mlp_positions.clear()
    with counting_positions(model) as (body, head), torch.no_grad():
        likelihood(model, rollouts, cache="dual")
    assert sum(body) == positions == count_positions(plans_of(model, rollouts, name="trajectory", cache="dual"))
    assert sum(mlp_positions) <= sum(head) == 4 * blocks


@pytest.mark.parametrize("cache", ["dual", "prefix"])
def test_a_chunk_stays_within_its_limit_however_many_blocks_there_are(cache):
    for block_size in (2, 4, 16):
        model = make_model("bidirectional", block_size)
        rollouts = sample(model, cache, PROMPTS[:1], 2, max_new_tokens=32, stop_at_eos=False)
        plans = plans_of(model, rollouts, name="trajectory", cache=cache)
        chunks = chunk(plans, 100)
        assert max(map(count_positions, chunks)) <= 100
        assert sum(len(plan.views) for each in chunks for plan in each) == 64


def test_merge_never_joins_steps_of_two_blocks_under_a_cache():
    model = make_model("bidirectional")
    rollouts = sample(model, "dual", PROMPTS[:1], 1, stop_at_eos=False)
    (plan,) = plans_of(model, rollouts, name="trajectory", cache="dual", options={"merge": 3})
    assert [(view.start, len(view.scored)) for view in plan.views] == [
        *((start, count) for start in (2, 6, 10) for count in (3, 1)),
        (14, 2),
    ]


@pytest.mark.parametrize("name", ["sequence", "quadrature", "mean_field", "coupled", "spg_block"])
def test_estimators_that_mask_beyond_a_block_are_refused(name):
    with pytest.raises(ValueError, match=r"masks beyond one block.*sampling\.cache=exact"):
        estimate_log_likelihood(make_model("bidirectional"), [[1]], [[2]], name, cache="dual")


@pytest.mark.parametrize(("kind", "reason"), [("block_causal", "exact cache is faster"), ("encoder", "has no cache")])
def test_models_without_an_approximate_cache_are_refused(kind, reason):
    with pytest.raises(UserError, match=reason):
        estimate_log_likelihood(make_model(kind), [[1, 2, 3, 4]], [[2]], cache="dual")


def test_a_users_estimator_is_scored_through_the_cache_if_it_keeps_to_blocks(tmp_path):
    (tmp_path / "own.py").write_text(
        "def backwards(response, rng): return [response.view(block[1:], 2.0) for block in response.blocks[::-1]]\n"
        "def whole(response, rng): return [response.view(response.positions, 1.0)]\n"
        "def noisy_prompt(response, rng): return [response.view([1, 3], 1.0, scored=[3])]\n"
    )
    model, prompt, response = make_model("bidirectional"), [4, 1, 5], [2, 7, 1, 8, 2, 8, 1, 8]
    plain = PlainCached(model, "dual")
    expected = sum(2 * plain.view_score(prompt, response, block, block[1:]) for block in plain.blocks(prompt, 8))
    own = estimate_log_likelihood(model, [prompt], [response], f"{tmp_path}/own.py:backwards", cache="dual")
    assert own.item() == pytest.approx(expected.item(), abs=1e-4)
    for name in ("whole", "noisy_prompt"):
        with pytest.raises(UserError, match="masks beyond one block in a view"):
            estimate_log_likelihood(model, [prompt], [response], f"{tmp_path}/own.py:{name}", cache="dual")


@pytest.mark.parametrize("kind", ["block_causal", "block_causal_shifted", "bidirectional", "encoder"])
def test_rollouts_without_a_cache_are_scored_whole_on_their_own_canvas(kind):
    model = make_model(kind)
    rollouts = sample(model, "exact", stop_at_eos=False)
    assert any(STOP in rollout.response_ids[:4] for rollout in rollouts)
    drawn = [sum(rollout.log_probs) for rollout in rollouts]
    assert likelihood(model, rollouts, max_new_tokens=14).tolist() == pytest.approx(drawn, abs=1e-4)
    assert likelihood(model, rollouts, {"shared": True, "options": {"focus": 0.4}}).isfinite().all()


def test_rollouts_are_refused_with_what_they_were_not_sampled_with():
    model = make_model("bidirectional")
    rollouts = sample(model, "dual", PROMPTS[:2], 1)
    with pytest.raises(UserError, match="another prompt"):
        estimate_log_likelihood(model, PROMPTS[1::-1], rollouts)
    for settings in ({"block_size": 2}, {"max_new_tokens": 13}):
        with pytest.raises(UserError, match="other blocks or another canvas"):
            likelihood(model, rollouts, **settings)
