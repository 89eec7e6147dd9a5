"""JustGRPO, its fast and block forms, and ForkGRPO, as their bundled recipes sample and score."""

from math import ceil

import numpy as np
import pytest
import torch

from oracles import MASK, PROMPTS, STOP, Plain, make_model
from rl_dlm import SamplingConfig, estimate_log_likelihood, generate
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.recipe.load import load_recipe
from rl_dlm.rollout.unmasking import draw


def sampled(name, model, *overrides):
    recipe = load_recipe(name, ["sampling.max_new_tokens=12", "sampling.block_size=4", *overrides])
    rollouts = generate(model, PROMPTS, recipe.sampling, samples=2)
    with torch.no_grad():
        return rollouts, estimate_log_likelihood(model, [r.prompt_ids for r in rollouts], rollouts, recipe.estimator)


def in_each_state(plain, rollout):
    """The [response, vocab] log-probabilities, from one plain pass for each token, in the state that revealed it."""
    prompt, steps, rows = rollout.prompt_ids, rollout.reveal_steps, []
    for index, step in enumerate(steps):
        ids = prompt + [token if at < step else MASK for token, at in zip(rollout.response_ids, steps, strict=True)]
        rows.append(plain.log_probs(prompt, ids + [MASK] * (rollout.canvas_length - len(steps)))[len(prompt) + index])
    return torch.stack(rows).detach()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("justgrpo-gsm8k", "bidirectional"),
        ("justgrpo-gsm8k", "bidirectional_shifted"),
        ("justgrpo-block-math", "block_causal"),
        ("justgrpo-block-math", "block_causal_shifted"),
    ],
)
def test_justgrpos_score_is_a_plain_token_by_token_likelihood(name, kind):
    model = make_model(kind)
    plain = Plain(model)
    for rollout, score in zip(*sampled(name, model), strict=True):
        prompt, response, expected = rollout.prompt_ids, rollout.response_ids, 0
        for index, token in enumerate(response):
            ids = prompt + response[:index] + [MASK] * (rollout.canvas_length - index)
            expected += plain.log_probs(prompt, ids)[len(prompt) + index, token].item()
        assert score.item() == pytest.approx(expected, abs=1e-4)


def test_the_fast_form_scores_the_quarter_with_the_most_entropy_in_a_quarter_of_the_passes():
    model = make_model("bidirectional")
    rollouts, scores = sampled("justgrpo-fast-gsm8k", model)
    for rollout, score in zip(rollouts, scores, strict=True):
        log_probs = in_each_state(Plain(model), rollout)
        top = torch.special.entr(log_probs.exp()).sum(1).topk(ceil(len(log_probs) / 4)).indices
        assert score.item() == pytest.approx(
            log_probs[top, torch.tensor(rollout.response_ids)[top]].sum().item(), abs=1e-4
        )
    with counting_positions(model) as (body, _):
        estimate_log_likelihood(model, [PROMPTS[0]], rollouts[:1], "high_entropy")
    assert sum(body) == len(rollouts[0].response_ids) // 4 * (2 + 12)


@pytest.mark.parametrize("kind", ["bidirectional", "block_causal"])
def test_forkgrpo_reveals_what_passes_or_else_the_leftmost_and_scores_those_fallbacks(kind):
    model, together = make_model(kind), 0
    for rollout, score in zip(*sampled("forkgrpo-gsm8k", model, "sampling.threshold=0.2"), strict=True):
        ids, steps, fallbacks = map(np.array, (rollout.response_ids, rollout.reveal_steps, rollout.fallbacks))
        log_probs = in_each_state(Plain(model), rollout)[range(len(ids)), ids].numpy()
        assert (np.exp(log_probs[~fallbacks]) > 0.2).all()
        for index in np.flatnonzero(fallbacks):
            assert (steps[:index] < steps[index]).all() and (steps[index + 1 :] != steps[index]).all()
        together += len(ids) - len(set(steps))
        counted = fallbacks & (np.arange(len(ids)) <= [*ids, STOP].index(STOP))
        assert score.item() == pytest.approx(len(ids) * log_probs[counted].sum() / max(1, counted.sum()), abs=1e-3)
    assert together > 3


def test_a_fallback_token_is_from_the_whole_policy_and_not_from_its_tail():
    logits = torch.tensor([0.7, 0.2, 0.1]).log().expand(40_000, -1)
    first, second = torch.rand(2, 40_000, generator=torch.Generator().manual_seed(0))
    drawn = draw(logits, first, SamplingConfig(order="fork", threshold=0.5, temperature=2), second)
    failed, tempered = drawn.confidence <= 0.5, (logits[0] / 2).softmax(0)
    assert not drawn.token[~failed].any() and failed.float().mean() == pytest.approx(1 - tempered[0].item(), abs=0.01)
    torch.testing.assert_close(drawn.token[failed].bincount() / failed.sum(), tempered, atol=0.015, rtol=0)
    torch.testing.assert_close(drawn.log_prob, tempered[drawn.token].log())


def test_a_sample_of_each_blocks_fallbacks_is_unbiased():
    model = make_model()
    (rollout,) = generate(model, PROMPTS[1:2], SamplingConfig(max_new_tokens=8, order="fork", threshold=0.9), seed=3)
    response = Response.from_rollout(model.spec, rollout)

    def mean_weights(count, **options):
        plans = plan_group(EstimatorConfig(name="fallbacks", options=options), [response] * count, (0, 0, 0))
        views = [view for plan in plans for view in plan.views]
        scored, weights = (np.concatenate([getattr(view, name) for view in views]) for name in ("scored", "weights"))
        return np.bincount(scored, weights) / count, len(views) / count

    (every, views), (some, fewer) = mean_weights(1), mean_weights(2000, per_block=1)
    assert some == pytest.approx(every, rel=0.15) and fewer < views and every.sum() == pytest.approx(len(response))
