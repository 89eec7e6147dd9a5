from math import exp, log, nan

import numpy as np
import pytest
import torch

from rl_dlm import DiffusionGRPOConfig
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.scorer import Scores
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.objectives.inputs import Loss, LossInputs
from rl_dlm.objectives.losses import make_loss
from runs import batch_advantages

EVERY_LOSS = [{"name": name} for name in ("grpo", "token_grpo", "spg", "wd1")]
EVERY_LOSS += [{"loss_type": name} for name in ("grpo", "dapo", "dr_grpo", "cispo", "sapo")]


def scores(*log_probs, weights=(0.5, 1.0, 0.5, 1.0)):
    """Plan 0 has two tokens, of which the first is in two views. Plan 1 has one."""
    index = map(torch.tensor, ([0, 0, 0, 1], [0, 0, 1, 2], [0, 1, 0, 0], [2, 1]))
    return Scores(torch.tensor(log_probs, requires_grad=True), torch.tensor(weights), *index, [3, 1], 2)


def loss(new, old=None, reference=None, advantages=(1.0, -2.0), estimator="coupled", **settings):
    """The sums over completions, or over tokens: the counts are equal, so no mean rescales them."""
    function = make_loss(ObjectiveConfig(**settings), EstimatorConfig(name=estimator), 8)
    old = old or new.with_log_probs(new.log_probs.detach())
    result = Loss.summed(*function(LossInputs(new, old, reference, torch.tensor(advantages), 1, 1)))
    (gradient,) = torch.autograd.grad(result.total, new.log_probs)
    return result.total.item(), gradient.tolist(), {name: value.item() for name, value in result.metrics.items()}


def group_advantages(rewards, config):
    return batch_advantages(rewards[None], config)[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"advantage": "mean"}, [-1, -1, 0, 2]),
        ({"advantage": "standardized"}, np.array([-1, -1, 0, 2]) / 3**0.5),
        ({"advantage": "leave_one_out"}, [-1.5, -1.5, 0, 3]),
        (
            {"advantage": "mean", "name": "wd1"},
            [a and 3 * (exp(a) / (2 / exp(1) + exp(2)) - exp(-a) / (2 * exp(1) + exp(-2))) for a in (-1, -1, 0, 2)],
        ),
    ],
)
def test_advantages_leave_out_ungraded_samples(settings, expected):
    assert group_advantages(np.array([0, 0, nan, 3]), ObjectiveConfig(**settings)) == pytest.approx(expected)


@pytest.mark.parametrize("rewards", [[0.1] * 3, [0.1 + 0.2, 0.3], [nan, nan], [1, nan], [0, 0]])
def test_no_spread_gives_exact_zeros(rewards):
    assert not group_advantages(np.array(rewards, dtype=float), ObjectiveConfig()).any()


def test_on_policy_grpo_is_the_length_normalised_policy_gradient():
    assert loss(scores(-1.0, -2.0, -3.0, -4.0)) == (1, [-0.25, -0.5, -0.25, 2], {"clip_share": 0})


def test_grpo_clips_the_sequence_ratio_and_adds_its_kl():
    new, old, reference = scores(-1.0, -2.0, -3.0, -4.0), scores(-1.0, -3.0, -3.0, -4.5), scores(-1.0, -4.0, -3.0, -3.0)
    value, gradient, metrics = loss(new, old, reference, kl_weight=0.1)
    # Both ratios are e^0.5: clipped where the advantage is positive, and not where it is negative.
    assert value == pytest.approx(-1.2 + 2 * exp(0.5) + 0.1 * (2**2 / 4 + 1**2 / 2))
    assert gradient == pytest.approx([0.05, 0.1, 0.05, 2 * exp(0.5) - 0.1])
    assert metrics == {"clip_share": 1, "kl": 1.5}


def test_token_grpo_has_a_ratio_and_a_k3_term_for_each_token():
    new, old, reference = scores(-1.0, -2.0, -3.0, -4.0), scores(-1.2, -3.0, -3.0, -3.0), scores(-1.0, -3.0, -3.0, -4.0)
    value, gradient, metrics = loss(new, old, reference, name="token_grpo", kl_weight=0.5)
    assert value == pytest.approx(-exp(0.1) - 1.2 + 2 * 0.8 + 0.5 * exp(-1), abs=1e-6)
    assert gradient == pytest.approx([-exp(0.1) / 2, 0.5 * (1 - exp(-1)), -exp(0.1) / 2, 0])
    assert metrics == pytest.approx({"clip_share": 2, "kl": exp(-1)})


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "cispo", "sapo"])
def test_under_an_elbo_trls_losses_have_one_ratio_a_completion(loss_type):
    # The first plan's tokens move apart, and their sum stays. Token ratios would be far outside the clip range.
    new, old = scores(-1.0, -2.0, -3.0, -4.0), scores(-4.0, -0.5, -3.0, -4.0)
    _, gradient, _ = loss(new, old, estimator="full_block", loss_type=loss_type)
    lengths = np.array([2, 2, 2, 1]) if loss_type in ("grpo", "sapo") else 1
    assert gradient == pytest.approx(np.array([-0.5, -1, -0.5, 2]) / lengths)


def test_a_sampled_steps_weight_scales_its_loss_and_not_its_ratio():
    def some(log_prob):  # the second of three tokens stands for all of them
        return Scores(log_prob, torch.tensor([3.0]), *torch.tensor([[0], [0], [1], [3]]), [1], 3)

    new, old = some(torch.tensor([-1.0], requires_grad=True)), some(torch.tensor([-1.1]))
    value, gradient, _ = loss(new, old, advantages=[2.0], estimator="trajectory", loss_type="grpo")
    assert [value, *gradient] == pytest.approx([-2 * exp(0.1)] * 2)


def test_a_weight_of_one_on_some_tokens_leaves_a_loss_by_sequence_as_it_is():
    new = Scores(torch.tensor([-1.0], requires_grad=True), torch.ones(1), *torch.tensor([[0], [0], [1], [4]]), [1], 4)
    old = new.with_log_probs(new.log_probs.detach())
    batch = LossInputs(new, old, None, torch.ones(1), 1, 4, sampler_log_probs=-torch.ones(1, 4))
    for correction in (None, {"mode": "token_truncate"}):
        function = make_loss(ObjectiveConfig(sampler_correction=correction), EstimatorConfig(name="high_entropy"), 8)
        assert torch.autograd.grad(function(batch)[0], new.log_probs)[0].item() == -0.25


def test_spg_mixes_in_the_upper_bound_for_negative_advantages_only():
    value, _, _ = loss(scores(-1.0, -2.0, -3.0, -4.0), advantages=(-1.0, 2.0), name="spg", upper_bound_share=0.25)
    upper = (log(0.5 * exp(-1.5) + 0.5 * exp(-4.5)) + log(exp(-3))) / 1.5
    assert value == pytest.approx(0.75 * -4 + 0.25 * upper + 2 * 4)


def test_wd1_is_a_weighted_log_likelihood():
    assert loss(scores(-1.0, -2.0, -3.0, -4.0), name="wd1") == (-4, [-0.5, -1, -0.5, 2], {})


@pytest.mark.parametrize("settings", EVERY_LOSS)
def test_extreme_scores_give_finite_gradients(settings):
    _, gradient, _ = loss(scores(-1.0, -900.0, -1.0, -1.0), scores(*[-500.0] * 4), advantages=(-1.0, 1.0), **settings)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("objective", "estimator", "message"),
    [
        ({"name": "token_grpo"}, "full_block", "every token"),
        ({"importance_sampling_level": "token"}, "full_block", "Use estimator trajectory"),
        ({"loss_type": "dapo", "importance_sampling_level": "token"}, "exact", "Use estimator trajectory"),
        ({"top_entropy_quantile": 0.2}, "sequence", "Use estimator trajectory"),
        ({"sampler_correction": {}}, "mean_field", "Use estimator trajectory"),
        ({"sampler_correction": {}}, {"name": "trajectory", "options": {"merge": 2}}, "without `merge`"),
        ({"use_bias_correction_kl": True}, "full_block", "by sequence"),
        ({"loss_type": "sapo", "clip": 0.1}, "trajectory", "no use for `clip`"),
        ({"loss_type": "cispo", "delta": 2}, "trajectory", "no use for `delta`"),
        ({"loss_type": "dapo", "name": "wd1"}, "trajectory", "keep one"),
        ({"loss_type": "bnpo"}, "trajectory", "Use dapo"),
        ({"options": {"scale": 2}}, "trajectory", "your own loss"),
        ({"max_sampling_rounds": 3}, "trajectory", "set dynamic_sampling"),
        ({}, "fallbacks", "sampling.threshold"),
        ({"name": "spg"}, "trajectory", "no ELBO"),
        ({"name": "wd1", "kl_weight": 0.1}, "mean_field", "no use for `kl_weight`"),
        ({}, {"name": "exact", "shared": True}, "none to share"),
        ({}, {"options": {"mirrored": True}}, "pairs"),
    ],
)
def test_senseless_pairs_are_refused(objective, estimator, message):
    with pytest.raises(UserError, match=message):
        DiffusionGRPOConfig(objective=objective, estimator=estimator)


def test_dipod_also_raises_completions_whose_rewards_are_all_equal():
    config = ObjectiveConfig(advantage="dipod")
    assert group_advantages(np.array([0, 0, nan, 3]), config) == pytest.approx([-0.95, -0.95, 0, 2.05])
    assert group_advantages(np.ones(3), config) == pytest.approx([0.05] * 3)
    with pytest.raises(ValueError, match="scale_rewards would blow up"):
        ObjectiveConfig(advantage="dipod", scale_rewards="group")
