"""The block ELBO of models whose sampler reveals a block's first token first."""

from collections import Counter
from itertools import permutations, product
from math import exp, log

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from oracles import MASK, VOCAB, Plain, make_model
from rl_dlm import SamplingConfig, estimate_log_likelihood, generate
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.references import reference_response
from rl_dlm.rollout.sampler import make_sampler

KINDS = ["block_causal_shifted", "first_token_apart", "causal_prefix"]
PROMPT = [4, 1, 5, 9]


@torch.no_grad()
def path_log_probs(model, prompt, block, first_first=True):
    """The log-probability of one block along each order of revealing it, a token a step."""
    plain, values = Plain(model), []
    for order in permutations(range(len(block))):
        if first_first and order[0]:
            continue
        ids, value = prompt + [MASK] * len(block), 0.0
        for index in order:
            value += plain.log_probs(prompt, ids)[len(prompt) + index, block[index]].item()
            ids[len(prompt) + index] = block[index]
        values.append(value)
    return np.array(values)


@pytest.mark.parametrize("kind", KINDS)
def test_the_elbo_is_the_mean_over_the_orders_that_the_sampler_can_take(kind):
    model, first, second = make_model(kind), [1, 2, 3, 4], [7, 7, 0, 5]
    expected = path_log_probs(model, PROMPT, first).mean() + path_log_probs(model, PROMPT + first, second).mean()
    assert estimate_log_likelihood(model, [PROMPT], [first + second], "exact").item() == pytest.approx(
        expected, abs=1e-4
    )


def test_any_order_is_the_mean_over_all_orders():
    model, block = make_model("block_causal_shifted"), [1, 2, 3, 4]
    ours = estimate_log_likelihood(model, [PROMPT], [block], {"name": "exact", "any_order": True}).item()
    assert ours == pytest.approx(path_log_probs(model, PROMPT, block, first_first=False).mean(), abs=1e-4)
    assert ours != pytest.approx(path_log_probs(model, PROMPT, block).mean(), abs=0.05)


def test_with_one_free_token_the_elbo_is_the_samplers_own_distribution():
    model, draws = make_model("block_causal_shifted", block_size=2), 20_000
    blocks = list(product(set(range(VOCAB)) - {MASK}, repeat=2))
    odds = estimate_log_likelihood(model, [PROMPT] * len(blocks), blocks).detach().double().exp().numpy()
    rollouts = generate(model, [PROMPT], SamplingConfig(max_new_tokens=2, order="random", batch_size=draws), draws)
    counts = Counter(tuple(rollout.response_ids) for rollout in rollouts)
    assert odds.sum() == pytest.approx(1, abs=1e-5)
    assert chisquare([counts[block] for block in blocks], odds / odds.sum() * draws).pvalue > 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_the_elbo_bounds_the_samplers_likelihood(kind):
    model, block = make_model(kind), [3, 0, 8, 8]
    likelihood = log(np.mean(list(map(exp, path_log_probs(model, PROMPT, block)))))
    assert estimate_log_likelihood(model, [PROMPT], [block], "exact").item() < likelihood


@pytest.mark.parametrize(
    "estimator",
    [
        {"name": "full_block"},
        {"name": "full_block", "options": {"views": 2, "mirrored": True, "stratified": True, "focus": 0.6}},
        {"name": "random_block", "options": {"views": 2}},
    ],
)
def test_the_estimators_are_unbiased_for_it(estimator):
    model = make_model("block_causal_shifted")
    # This prompt ends inside a block, whose first token is then given.
    (rollout,) = generate(model, [PROMPT[:3]], SamplingConfig(max_new_tokens=9, order="random", stop_at_eos=False))
    expected = Plain(model).elbo(rollout.prompt_ids, rollout.response_ids).item()
    with torch.no_grad():
        values = (
            estimate_log_likelihood(model, [rollout.prompt_ids] * 1500, [rollout] * 1500, estimator).double().numpy()
        )
    assert values.mean() == pytest.approx(expected, abs=4 * values.std() / len(values) ** 0.5)


def hidden_sets(response):
    (plan,) = plan_group(EstimatorConfig(name="exact"), [response], (0, 0, 0))
    return {tuple(view.ids == MASK) for view in plan.views}


@pytest.mark.parametrize("steps_per_block", [4, 2])
def test_a_first_token_is_hidden_only_in_a_state_that_the_sampler_drew_other_tokens_from(steps_per_block):
    model = make_model("block_causal_shifted")
    (rollout,) = generate(model, [PROMPT], SamplingConfig(max_new_tokens=4, steps_per_block=steps_per_block))
    with_first_hidden = {hidden for hidden in hidden_sets(Response.from_rollout(model.spec, rollout)) if hidden[0]}
    assert with_first_hidden == (set() if steps_per_block == 4 else {(True,) * 4})


def test_supervised_training_covers_every_state():
    sampler = make_sampler(make_model("block_causal_shifted"), SamplingConfig(max_new_tokens=4))
    assert len(hidden_sets(reference_response(sampler, PROMPT, "123"))) == 15
