import numpy as np
import pytest

from runs import assert_same_run, metrics, trained_turns, trainer_for

SETTINGS = {"dynamic_sampling": True, "group_size": 3}


def rarely(completions, **_):
    return [float(text[:2] in ("11", "22", "33", "44", "55", "66")) for text in completions]


def test_the_batch_fills_with_groups_that_differ_and_the_metrics_are_of_all_that_was_sampled(tmp_path):
    seen = []

    def reward(completions, **_):
        seen.extend(rarely(completions))
        return rarely(completions)

    trainer = trainer_for(tmp_path, reward=reward, objective=SETTINGS, prompts_per_step=5)
    trainer.train()
    groups, (line,) = np.reshape(seen, (-1, 3)), metrics(tmp_path)
    first_five = groups[groups.std(1) > 0][:5]
    expected = (first_five - first_five.mean(1, keepdims=True)) / first_five.std(1, ddof=1, keepdims=True)
    np.testing.assert_allclose([turn.advantages[0] for turn in trained_turns(trainer)], np.ravel(expected))
    assert line["sampling_rounds"] > 1 and trainer._algorithm.batch.counts.completions == 15
    figures = [groups.mean(), groups.std(ddof=1), (groups.std(1) == 0).mean()]
    assert [line["reward"], line["reward_std"], line["no_spread_share"]] == pytest.approx(figures)


def test_it_gives_up_after_its_rounds_and_each_round_draws_anew(tmp_path, caplog):
    seen = []

    def constant(completions, **_):
        seen.append(tuple(completions))
        return [1.0] * len(completions)

    trainer_for(tmp_path, reward=constant, objective=SETTINGS | {"max_sampling_rounds": 4}, max_steps=3).train()
    assert [(line["sampling_rounds"], line["grad_norm"]) for line in metrics(tmp_path)] == [(4, 0)] * 3
    assert len(set(seen)) == 12 and "no gradient" in caplog.text


@pytest.mark.parametrize("stop", [2, 3])
def test_a_run_resumes_bit_for_bit_with_every_option_that_a_batch_carries(tmp_path, stop):
    objective = SETTINGS | {"updates_per_batch": 2, "loss_type": "dapo", "scale_rewards": "batch", "kl_weight": 0.1}
    objective |= {"top_entropy_quantile": 0.5, "sampler_correction": {"mode": "token_truncate"}}

    def train(name, steps):
        settings = {"estimator": "trajectory", "objective": objective, "max_steps": steps}
        trainer_for(tmp_path / name, reward=rarely, **settings).train(resume_from_checkpoint=True)

    train("unbroken", 6)
    train("resumed", stop)
    train("resumed", 6)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    assert max(line.get("sampling_rounds", 0) for line in metrics(tmp_path / "unbroken")[3:]) > 1
