"""Our losses and advantages against TRL's own code, on the same per-token log-probabilities.

TRL's loss is a private method, so it is called on a stub. A new TRL may need more attributes on that.
"""

import copy
from collections import defaultdict
from functools import partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import nanstd

from rl_dlm import DiffusionGRPOConfig
from rl_dlm.estimators.scorer import Scorer, Scores
from rl_dlm.objectives.inputs import LossInputs
from rl_dlm.objectives.losses import make_loss
from runs import batch_advantages, trained_turns, trainer_for

LENGTHS, LIMIT = torch.tensor([7, 1, 4, 7, 5, 2]), 9
REAL = torch.arange(7) < LENGTHS[:, None]
ADVANTAGES = torch.tensor([1.5, -0.3, 0.0, -1.2, 0.4, -0.7], dtype=torch.float64)
CORRECTED = {"vllm_importance_sampling_correction": True, "vllm_importance_sampling_clip_max": 1.3}
OPTIONS = {
    "plain": {},
    "kl": {"beta": 0.3},
    "kl without its correction": {"beta": 0.3, "use_bias_correction_kl": False},
    "top entropy": {"top_entropy_quantile": 0.3, "beta": 0.1},
    **{
        mode: CORRECTED | {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_min": 0.7, "beta": 0.1}
        for mode in ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
    },
}
CLIPS = [{"epsilon": 0.1, "epsilon_high": 0.28}, {"delta": 1.4}]
OWN_OPTIONS = {"cispo": [{"epsilon_high": 1.1}], "sapo": [{"sapo_temperature_pos": 2.0, "sapo_temperature_neg": 3.0}]}


def trl_stub(settings, log_probs=None, entropies=None):
    arguments = {"vllm_importance_sampling_correction": False, "max_completion_length": LIMIT} | settings
    args = GRPOConfig("unused", use_cpu=True, bf16=False, **arguments)
    stub = SimpleNamespace(**vars(args), args=args, accelerator=Accelerator(), model=torch.nn.Identity().eval())
    stub.use_vllm, stub.aux_loss_enabled, stub._entropy_bonus_enabled = True, False, False
    stub.epsilon_low, stub.epsilon_high = args.epsilon, args.epsilon_high or args.epsilon
    stub._metrics = {"eval": defaultdict(list)}
    stub._get_per_token_logps_and_entropies = lambda *_, **__: (log_probs, entropies, None)
    stub.get_high_entropy_mask = partial(GRPOTrainer.get_high_entropy_mask, stub)
    return stub


def as_scores(log_probs, rows):
    plan, position = REAL[rows].nonzero().T
    lengths = LENGTHS[rows]
    weights = torch.ones(len(plan))
    return Scores(log_probs[rows][REAL[rows]], weights, plan, plan, position, lengths, lengths.tolist(), 7)


@pytest.mark.parametrize(
    ("loss_type", "level"), list(product(["grpo", "dapo", "dr_grpo", "cispo", "sapo"], ["token", "sequence"]))
)
def test_every_loss_equals_trls_in_value_and_gradient_however_the_batch_is_split(loss_type, level):
    noise = torch.randn(5, *REAL.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    old, entropies = -noise[0].abs() - 1, noise[4].abs().float()
    new = (old + 0.4 * noise[1] + torch.tensor([0.3, 0, 0, 0.5, 0, -0.5])[:, None]).requires_grad_()
    reference, sampled, values = old + 0.3 * noise[2], old + 0.2 * noise[3], set()
    ids = torch.zeros_like(REAL, dtype=torch.long)
    inputs = {"prompt_ids": ids, "prompt_mask": ids, "completion_ids": ids, "completion_mask": REAL.long()}
    inputs |= {"advantages": ADVANTAGES, "num_items_in_batch": LENGTHS.sum(), "old_per_token_logps": old}
    inputs |= {"ref_per_token_logps": reference, "sampling_per_token_logps": sampled}
    cases = [*OPTIONS.values(), *OWN_OPTIONS.get(loss_type, CLIPS)]
    for options in cases:
        settings = {"loss_type": loss_type, "importance_sampling_level": level, **options}
        stub = trl_stub(settings, new, entropies)
        expected = GRPOTrainer._compute_loss(stub, None, inputs)

        config = DiffusionGRPOConfig(estimator="trajectory", max_completion_length=LIMIT, **settings)
        kept = stub.get_high_entropy_mask(entropies, REAL, 1 - stub.top_entropy_quantile)
        function, ours, kl = make_loss(config.objective, config.estimator, config.sampling.max_new_tokens), 0, 0
        for rows in (slice(0, 1), slice(1, 6)):
            scores = (
                as_scores(new, rows),
                as_scores(old, rows),
                as_scores(reference, rows) if config.objective.kl_weight else None,
            )
            batch = LossInputs(*scores, ADVANTAGES[rows], 6, int(LENGTHS.sum()), sampled[rows], kept[rows])
            losses, metrics = function(batch)
            ours, kl = ours + losses.sum() / 6, kl + metrics.get("kl", torch.zeros(1)).sum() / 6
        torch.testing.assert_close(ours, expected, atol=1e-12, rtol=0)
        torch.testing.assert_close(*(torch.autograd.grad(each, new) for each in (ours, expected)), atol=1e-12, rtol=0)
        if config.objective.kl_weight and loss_type in ("dapo", "dr_grpo", "cispo"):
            assert kl.item() == pytest.approx(stub._metrics["eval"]["kl"][0])
        values.add(round(expected.item(), 9))
    assert len(values) == len(cases), "an option had no effect on these inputs"


def test_the_tokens_of_most_entropy_are_those_that_trl_keeps_of_the_whole_batch(tmp_path):
    trainer = trainer_for(tmp_path, estimator="trajectory", top_entropy_quantile=0.2, objective={"kl_weight": 0.1})
    before = copy.deepcopy(trainer.policy)
    trainer.train()
    samples = trained_turns(trainer)
    scores = Scorer(before, with_entropies=True)([sample.plan for sample in samples])
    real = torch.arange(scores.longest) < scores.lengths[:, None]
    expected = trl_stub({}).get_high_entropy_mask(scores.sum_by_position(scores.entropies), real, 0.8)
    assert [kept for sample in samples for kept in sample.high_entropy] == expected[real].tolist()


@pytest.mark.parametrize("scale", ["group", "batch", "none", True, False])
def test_scale_rewards_divides_as_trl_does(scale):
    rewards = torch.tensor([[0, 1, torch.nan, 3], [2, 2, 2, 2], [1e-4, 0, 0, 5e-4]], dtype=torch.float64)
    deviation = {"group": nanstd(rewards, dim=1)[:, None] + 1e-4, "batch": nanstd(rewards) + 1e-4, "none": 1}
    expected = (rewards - rewards.nanmean(1, keepdim=True)) / deviation[
        trl_stub({"scale_rewards": scale}).scale_rewards
    ]
    ours = batch_advantages(rewards.numpy(), DiffusionGRPOConfig(scale_rewards=scale).objective)
    np.testing.assert_allclose(ours, expected.nan_to_num(), rtol=1e-6)
