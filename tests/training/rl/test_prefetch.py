"""`training.batches_ahead`."""

import copy
import decimal
import shutil
import signal
import sqlite3
import threading

import pytest
import torch
from transformers import TrainerCallback

from layouts import write_diffusion_gemma
from oracles import make_model
from rl_dlm import SamplingConfig
from rl_dlm.background import in_background
from rl_dlm.errors import UserError
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.rewards.plugins.deadline import RewardTimeout, call_with_timeout
from rl_dlm.rollout.sampler import make_sampler
from rl_dlm.training.rl.policy_gradient import PolicyGradient
from runs import assert_same_run, digits, faulty, metrics, train, trainer_for, weights

AHEAD, SAFE = "training.batches_ahead=1", "rewards.0.thread_safe=true"


class Versions(TrainerCallback):
    """Keeps a copy of the policy after each number of updates."""

    def __init__(self, model):
        self.model, self.copies = model, [copy.deepcopy(model)]

    def on_step_end(self, *_, **__):
        self.copies.append(copy.deepcopy(self.model))


@pytest.mark.parametrize(("ahead", "updates", "versions"), [(1, 1, [0, 0, 1, 2, 3, 4]), (2, 2, [0] * 6 + [2, 2])])
def test_a_batch_is_drawn_and_scored_by_the_weights_of_its_version(tmp_path, monkeypatch, ahead, updates, versions):
    model, seen, call = make_model(), [], PolicyGradient.loss

    def spy(self, episodes):
        loss = call(self, episodes)
        seen.append([turn for episode in episodes for turn in episode.turns])
        return loss

    def reward(prompts, completion_ids, trainer_state, **_):
        drawn[trainer_state.global_step] = prompts[::4], completion_ids
        return [float(sum(ids)) for ids in completion_ids]

    monkeypatch.setattr(PolicyGradient, "loss", spy)
    history, drawn = Versions(model), {}
    settings = {"batches_ahead": ahead, "max_steps": len(versions), "objective": {"updates_per_batch": updates}}
    trainer_for(tmp_path, model, reward, callbacks=[history], **settings).train()
    assert [line["staleness"] for line in metrics(tmp_path)] == [step - each for step, each in enumerate(versions)]
    assert list(drawn) == list(range(0, len(versions), updates))
    for step, (version, samples) in list(enumerate(zip(versions, seen, strict=True)))[::updates]:
        then, (prompts, completions) = history.copies[version], drawn[step]
        keys = [(0, step // updates + 1, slot) for slot in range(3)]
        again = make_sampler(then, SamplingConfig(max_new_tokens=8)).sample(prompts, keys, 4)
        assert [rollout.completion_ids for rollout in again] == completions
        plans, old = [sample.plan for sample in samples], torch.cat([sample.old for sample in samples])
        torch.testing.assert_close(old, Scorer(then)(plans).log_probs, atol=1e-4, rtol=0)
        assert ((old - Scorer(history.copies[step])(plans).log_probs).abs().max() > 0.01) == (step > version)
    assert max(line.get("sampler_gap", 0) for line in metrics(tmp_path)) < 1e-4


def test_a_batch_is_graded_while_the_one_before_is_trained_on(tmp_path):
    """Each side waits for the other, so a loop that did one after the other would time out."""
    meeting = threading.Barrier(2, timeout=30)

    class InUpdate(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step < 2:
                meeting.wait()

    def reward(completions, trainer_state, **_):
        if trainer_state.global_step:
            meeting.wait()
        return digits(completions)

    trainer_for(
        tmp_path, reward={"name": reward, "thread_safe": True}, callbacks=[InUpdate()], batches_ahead=1, max_steps=3
    ).train()
    assert len(metrics(tmp_path)) == 3


def test_the_first_update_and_a_run_with_none_ahead_are_those_of_the_loop_in_step(workshop, tmp_path):
    plain, zero = (train(workshop, tmp_path / name, *more) for name, more in (("a", []), ("b", [AHEAD[:-1] + "0"])))
    assert_same_run(zero, plain)
    ahead = train(workshop, tmp_path / "c", AHEAD)
    torch.testing.assert_close(weights(ahead / "checkpoint-2"), weights(plain / "checkpoint-2"), atol=0, rtol=0)
    assert metrics(ahead)[3]["reward"] != metrics(plain)[3]["reward"]


@pytest.mark.parametrize(
    "settings", [["training.batches_ahead=2", "objective.updates_per_batch=1", SAFE], [AHEAD]], ids=str
)
def test_a_run_resumes_bit_for_bit_from_every_step(workshop, tmp_path, settings):
    """Also with a reward that draws from the global generator, and evaluations between the batches."""
    settings = [f"rewards=[{workshop}/rewards.py:dice]", *settings, "training.eval_steps=2", "training.max_steps=5"]
    unbroken = train(workshop, tmp_path / "unbroken", *settings)
    for step in range(4, 0, -1):
        run = shutil.copytree(unbroken, tmp_path / f"from-{step}", ignore=shutil.ignore_patterns("final"))
        for later in range(step + 1, 6):
            shutil.rmtree(run / f"checkpoint-{later}")
        assert_same_run(train(workshop, run, *settings, resume=True), unbroken)


def test_an_extended_run_is_the_longer_run_also_with_a_methods_state(workshop, tmp_path):
    write_diffusion_gemma(tmp_path / "gemma")
    settings = [AHEAD, f"model={tmp_path}/gemma", "sampling={max_new_tokens: 4, uniform: {max_denoising_steps: 2}}"]
    settings += ["estimator=trajectory", f"rewards=[{workshop}/rewards.py:ids]", "data.eval=null"]
    train(workshop, tmp_path / "extended", *settings, "training.max_steps=2")
    assert_same_run(
        train(workshop, tmp_path / "extended", *settings, resume=True), train(workshop, tmp_path / "a", *settings)
    )


def test_a_reward_that_fails_ahead_stops_the_run_when_its_batch_is_due(workshop, tmp_path, monkeypatch):
    settings = [AHEAD, faulty(workshop, 2, "raise"), "objective.updates_per_batch=1", "training.save_steps=99"]
    settings += [SAFE, "rewards.1.thread_safe=true"]
    with pytest.raises(UserError, match=r"(?s)faulty failed on sample 1 .*boom.*checkpoint-2"):
        train(workshop, tmp_path / "run", *settings)
    assert [line["step"] for line in metrics(tmp_path / "run")] == [0, 1, 2]
    monkeypatch.setenv("HEALTHY", "1")
    assert_same_run(
        train(workshop, tmp_path / "run", *settings, resume=True), train(workshop, tmp_path / "a", *settings)
    )


def test_a_mended_reward_grades_again_what_was_skipped_ahead(tmp_path):
    def broken(completions, trainer_state, **_):
        assert is_mended or trainer_state.global_step < 1
        return digits(completions)

    reward = {"name": broken, "thread_safe": True}
    is_mended, settings = False, {"reward": reward, "batches_ahead": 1, "on_reward_error": "skip", "max_steps": 4}
    with pytest.raises(UserError, match="No sample could be graded"):
        trainer_for(tmp_path, **settings).train()
    is_mended = True
    trainer_for(tmp_path, **settings).train(resume_from_checkpoint=True)
    assert [line["left_out"] for line in metrics(tmp_path)] == [0, 12, 12, 0]


def test_a_timeout_ends_a_reward_that_spins_in_the_background():
    ended = threading.Event()

    def spins():
        try:
            while True:
                pass
        finally:
            ended.set()

    assert isinstance(in_background(lambda: call_with_timeout(spins, 0.05)).exception(), RewardTimeout)
    assert ended.wait(10)


def test_a_reward_gives_the_same_values_ahead_as_in_step(tmp_path, caplog):
    def bound_to_its_thread(completions, **_):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return [database.execute("select 1").fetchone()[0] * decimal.getcontext().prec] * len(completions)

    database = sqlite3.connect(":memory:")
    with decimal.localcontext(prec=50):
        trainer_for(tmp_path, reward=bound_to_its_thread, batches_ahead=1, max_steps=2).train()
    assert [line["reward"] for line in metrics(tmp_path)] == [50, 50] and "thread_safe: true" in caplog.text


def test_a_resume_keeps_the_masks_that_the_old_scores_were_taken_on(workshop, tmp_path):
    """The estimator cannot draw the same masks twice, and at a rate of 0 any other would move the ratio."""
    (tmp_path / "mine.py").write_text(
        "import os\ndef one(response, rng):\n"
        "    return [response.view([response.positions[os.urandom(1)[0] % len(response)]], 50)]"
    )
    settings = [AHEAD, f"estimator={tmp_path}/mine.py:one", "training.learning_rate=0", "objective.clip=0.001"]
    train(workshop, tmp_path / "run", *settings, "training.max_steps=1")
    steps = metrics(train(workshop, tmp_path / "run", *settings, resume=True))[1:]
    assert [line["clip_share"] for line in steps] == [0] * 4 and all(line["grad_norm"] for line in steps)


@pytest.mark.parametrize(
    ("verb", "setting", "message"),
    [
        ("train", "objective.dynamic_sampling=true", "each round's rewards"),
        ("train", "objective={name: wd1}", "no ratio"),
        ("train", "training.batches_ahead=9", "less than or equal to 8"),
        ("sft", "training.seed=0", "is for RL"),
    ],
)
def test_what_cannot_work_ahead_is_refused(workshop, tmp_path, verb, setting, message):
    with pytest.raises(UserError, match=message):
        train(workshop, tmp_path, AHEAD, setting, verb=verb)
