"""Advantages and rewards by token, against plain advantages and against enumeration."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from oracles import MASK, PROMPTS, Plain, gradient, make_model
from rl_dlm import Rollout, SamplingConfig, generate
from rl_dlm.errors import RewardError, UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.models.tiny import tiny_tokenizer
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.objectives.inputs import LossInputs
from rl_dlm.objectives.losses import make_loss
from rl_dlm.rewards.grader import Grader
from runs import SGD, assert_same_run, digits, episodes_of, lines, metrics, train, trainer_for, update_of

EXAMPLE = Path(__file__).parents[3] / "examples/process_reward.py"


def by_block(rewards, *, rollouts, rows):
    assert [row["prompt"] for row in rows] == [each.prompt_ids for each in rollouts]
    blocks = [(len(each.prompt_ids) + np.arange(len(each.response_ids))) // 2 for each in rollouts]
    return [reward * np.cos(numbers) for reward, numbers in zip(rewards, blocks, strict=True)]


def by_step(rewards, *, rollouts):
    return [reward * np.cos(each.reveal_steps) for reward, each in zip(rewards, rollouts, strict=True)]


def token_values(rollouts, **_):
    return [np.array(each.response_ids) / 10 for each in rollouts]


def test_constant_credit_by_token_is_a_plain_advantage_bit_for_bit(tmp_path):
    def spread(values, rollouts):
        return [np.full(len(each.response_ids), value) for value, each in zip(values, rollouts, strict=True)]

    def advantage(rewards, *, rollouts):
        return spread(rewards - rewards.mean(), rollouts)

    def reward(completions, rollouts):
        return spread(digits(completions), rollouts)

    plain = update_of(trainer_for(tmp_path / "plain", objective={"advantage": "mean"}, **SGD))
    assert plain.any()
    assert update_of(trainer_for(tmp_path / "advantage", objective={"advantage": advantage}, **SGD)).equal(plain)
    assert update_of(trainer_for(tmp_path / "reward", None, reward, objective={"advantage": "mean"}, **SGD)).equal(
        plain
    )


@pytest.mark.parametrize("estimator", ["full_block", "trajectory", {"name": "trajectory", "options": {"steps": 1}}])
def test_every_loss_has_the_plain_gradient_under_constant_credit_also_off_policy(estimator):
    model, config = make_model(), EstimatorConfig.model_validate(estimator)
    rollouts = generate(model, PROMPTS[:4], SamplingConfig(max_new_tokens=7, temperature=1))
    new = Scorer(model)(plan_group(config, [Response.from_rollout(model.spec, each) for each in rollouts], (0, 0, 0)))
    drift = torch.tensor([0.5, 0.5, -0.1, 0.1])[new.plan]
    plain = LossInputs(
        new, new.with_log_probs(new.log_probs.detach() - drift), None, torch.tensor([1, -2, 3, -1.0]), 4, 30
    )
    for settings in [{}, *({"loss_type": name} for name in ("grpo", "dapo", "dr_grpo", "cispo", "sapo"))]:
        loss = make_loss(ObjectiveConfig(**settings), config, 8)
        expected, ours = (
            torch.autograd.grad(loss(batch)[0].sum(), new.log_probs)[0]
            for batch in (plain, replace(plain, credit=plain.token_advantages))
        )
        assert expected.any()
        torch.testing.assert_close(ours, expected)


def block_objective(plain, episode):
    rollout = episode.reply
    blocks = plain.blocks(rollout.prompt_ids, len(rollout.response_ids))
    terms = plain.block_terms(rollout.prompt_ids, rollout.response_ids, canvas=rollout.canvas_length)
    elbos = [sum(chance * value for _, chance, value in block) for block in terms]
    credits = [episode.reward * np.cos(block[0] // 2) for block in blocks]
    return sum(credit * elbo for credit, elbo in zip(credits, elbos, strict=True)) / len(rollout.response_ids)


@pytest.mark.parametrize("kind", ["block_causal", "block_causal_shifted"])
@pytest.mark.parametrize(
    ("estimator", "error"),
    [("exact", 1e-4), ({"name": "full_block", "options": {"views": 200, "stratified": True}}, 0.08)],
)
def test_the_gradient_under_credit_by_block_matches_enumeration(tmp_path, kind, estimator, error):
    plain = Plain(model := make_model(kind, block_size=2))
    objective, sampling = {"advantage": by_block, "group_size": 2}, {"max_new_tokens": 5}
    trainer = trainer_for(tmp_path, model, objective=objective, sampling=sampling, estimator=estimator, **SGD)
    update, episodes = update_of(trainer), episodes_of(trainer)
    expected = gradient(sum(block_objective(plain, each) for each in episodes) / len(episodes), plain.backbone)
    assert (update - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("kind", ["block_causal", "bidirectional"])
def test_the_gradient_under_credit_by_step_is_that_of_the_samplers_steps(tmp_path, kind):
    plain, sampling = Plain(model := make_model(kind)), {"steps_per_block": 2}
    trainer = trainer_for(
        tmp_path, model, objective={"advantage": by_step}, sampling=sampling, estimator="trajectory", **SGD
    )
    update, episodes, total = update_of(trainer), episodes_of(trainer), 0
    for episode in episodes:
        rollout = episode.reply
        for step in set(rollout.reveal_steps):
            shown = [t if at < step else MASK for t, at in zip(rollout.response_ids, rollout.reveal_steps, strict=True)]
            ids = rollout.prompt_ids + shown + [MASK] * (rollout.canvas_length - len(shown))
            log_probs = plain.log_probs(rollout.prompt_ids, ids)[len(rollout.prompt_ids) :]
            drawn = sum(log_probs[i, t] for i, t in enumerate(rollout.response_ids) if rollout.reveal_steps[i] == step)
            total += episode.reward * np.cos(step) * drawn / len(shown)
    torch.testing.assert_close(update, gradient(total / len(episodes), plain.backbone), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("scale", [None, "batch"])
def test_a_users_loss_gets_each_tokens_reward_against_its_groups_baseline(tmp_path, scale):
    seen = []

    def loss(batch):
        seen.append(batch)
        return -(batch.token_advantages * batch.new.sum_by_position(batch.new.log_probs)).sum(1)

    rewards = [{"name": token_values, "weight": 2}, digits]
    trainer_for(tmp_path, None, rewards, objective={"name": loss, "scale_rewards": scale}).train()
    (batch,) = seen
    assert [row["prompt"] for row in batch.rows] == [each.prompt_ids for each in batch.rollouts]
    values = [np.array(each.response_ids) / 5 + digits([each.text])[0] for each in batch.rollouts]
    means, within = (np.array([measure(each) for each in values]).reshape(3, 4) for measure in (np.mean, np.var))
    np.testing.assert_allclose(batch.rewards, means.ravel(), rtol=1e-6)
    for index, own in enumerate(values):
        group = index // 4
        variance = means.var(ddof=1) + within.mean() if scale else means[group].var(ddof=1) + within[group].mean()
        expected = (own - means[group].mean()) / (variance**0.5 + (1e-4 if scale else 0))
        np.testing.assert_allclose(
            batch.token_advantages[index], np.pad(expected, (0, batch.new.longest - len(own))), atol=1e-5
        )
        assert batch.advantages[index] == pytest.approx(expected.mean(), abs=1e-5)
    assert batch.teacher is None and metrics(tmp_path)[0]["reward_std_by_token"] > 0


def test_a_group_whose_rewards_differ_only_between_tokens_is_trained_on(tmp_path):
    def halves(rollouts):
        return [np.arange(len(each.response_ids)) % 2 for each in rollouts]

    settings = {"objective": {"dynamic_sampling": True}, "sampling": {"stop_at_eos": False}}
    assert update_of(trainer_for(tmp_path, make_model("bidirectional"), halves, **settings)).any()
    assert (metrics(tmp_path)[0]["no_spread_share"], metrics(tmp_path)[0]["sampling_rounds"]) == (0, 1)


def test_an_episodes_values_run_through_its_turns(tmp_path):
    def counting(rewards, *, rollouts):
        return [np.arange(sum(len(turn.response_ids) for turn in turns)) for turns in rollouts]

    turns = {"respond": lambda messages, **_: [{"role": "user", "content": "7"}], "max_turns": 2}
    trainer = trainer_for(
        tmp_path, None, lambda completions: [1] * len(completions), objective={"advantage": counting}, turns=turns
    )
    trainer.train()
    first, second = next(each.turns for each in episodes_of(trainer) if len(each.turns) == 2)
    start = len(first.rollout.response_ids)
    assert second.advantages.tolist() == list(range(start, start + len(second.rollout.response_ids)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimator": "sequence", "objective": {"advantage": by_step}}, "sequence scores a token in views that show"),
        ({"objective": {"name": "spg", "advantage": by_step}}, "spg weighs whole completions"),
        ({"objective": {"name": "wd1"}, "reward": token_values}, "wd1 weighs whole completions"),
        ({"objective": {"advantage": by_step}, "reward": token_values}, "by_step takes one for each completion"),
        (
            {"objective": {"advantage": lambda rewards: [0, np.ones(99), 0, 0]}},
            r"completion 2 of its group .* its \d+ response_ids, but gave the shape \[99\], .* prompt is \[\d, ",
        ),
        ({"objective": {"advantage": lambda rewards: [[[1], [1, 2]]] * 4}}, "must give completion 1 of its group"),
        (
            {"reward": lambda rollouts: [[1.0] * 99 for _ in rollouts]},
            r"99 values for a completion that has \d+ response_ids. Its prompt: \[\d, ",
        ),
        ({"reward": lambda rollouts: [[np.nan] * len(each.response_ids) for each in rollouts]}, "a finite number"),
    ],
)
def test_credit_that_cannot_be_honoured_is_refused_before_any_update(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        trainer_for(tmp_path, **settings).train()
    assert not (tmp_path / "final").exists()


def test_saved_texts_have_no_rollouts_and_a_column_of_that_name_is_still_a_column():
    with pytest.raises(RewardError, match="needs `rollouts`, which saved texts lack"):
        Grader([token_values]).grade([{"prompt": "a"}], ["b"])
    assert Grader([lambda rollouts, **_: rollouts]).grade([{"prompt": "a", "rollouts": 3}], ["b"]).total == [3]


def test_rewards_by_token_resume_between_updates_and_ahead_of_their_batch(workshop, tmp_path):
    settings = [f"rewards=[{{name: '{workshop}/rewards.py:by_token', thread_safe: true}}]", "training.batches_ahead=1"]
    unbroken = train(workshop, tmp_path / "unbroken", *settings, "training.eval_steps=1")
    train(workshop, tmp_path / "resumed", *settings, "training.eval_steps=1", "training.max_steps=3")
    assert_same_run(train(workshop, tmp_path / "resumed", *settings, "training.eval_steps=1", resume=True), unbroken)
    assert all(
        isinstance(each["advantage"], float) for each in lines(unbroken / "samples.jsonl") if "advantage" in each
    )


@pytest.mark.parametrize(
    ("text", "paid"),
    [
        ("3+1=4,4+4=8", "111111" + "11111" + "11"),
        ("3+1=5,5+4=9", "000000" + "11111" + "11"),
        ("3+1=4,1+1=2", "111111" + "00000" + "00"),
        ("3+1=4,4+4=8,8", "111111" + "111111" + "0" + "00"),
    ],
)
def test_the_example_pays_the_tokens_of_right_steps(tmp_path, text, paid):
    tokenizer = tiny_tokenizer(["+=,"])
    tokenizer.save_pretrained(tmp_path)
    ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
    rollout = Rollout([1], ids, text, False, [*ids, 0], [], [], 4, 16, 1)
    grader = Grader([{"name": f"{EXAMPLE}:worked_steps", "options": {"tokenizer": str(tmp_path)}}])
    (values,) = grader.grade([{"prompt": "3+1+4:"}], [text], rollouts=[rollout]).by_token
    assert values == pytest.approx(list(map(int, paid)))
