"""The first-hour check on a tiny LLaDA, and each of its verdicts on both sides of its limit."""

import json
import sys

import numpy as np
import pytest

from layouts import write_checkpoint
from rl_dlm.analysis import verdicts
from rl_dlm.analysis.first_hour import first_hour, short_recipe
from rl_dlm.cli.main import main
from runs import metrics

REWARDS = """
def letters(completions, **_):
    return [sum(map(str.isalpha, text)) / 8 for text in completions]

def fading(completions, trainer_state, **_):
    return [index % 2 - trainer_state.global_step for index in range(len(completions))]
"""


@pytest.fixture
def tiny_llada(tmp_path, monkeypatch):
    """Returns overrides that put a tiny model of LLaDA's name and layout, and a few rows, in a bundled recipe."""
    monkeypatch.chdir(tmp_path)
    write_checkpoint("llada", tmp_path / "LLaDA-8B-Instruct")
    rows = (json.dumps({"question": f"{n}+1?", "answer": f"#### {n + 101}"}) for n in range(20))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    (tmp_path / "rewards.py").write_text(REWARDS)
    return [
        "model={name: LLaDA-8B-Instruct}",
        *("data.train=rows.jsonl", "data.eval=rows.jsonl", "data.template='{prompt}'", "data.chat=false"),
        *("sampling.max_new_tokens=8", "sampling.block_size=8", "sampling.steps_per_block=2", "objective.group_size=4"),
    ]


def outcomes(*overrides, **options):
    return {each.check: each.outcome for each in first_hour(short_recipe("llada-gsm8k-24gb", overrides), **options)}


def test_the_command_trains_50_steps_and_fails_a_model_that_cannot_do_sums(tiny_llada, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rl-dlm", "first-hour", "llada-gsm8k-24gb", *tiny_llada, "--json"])
    with pytest.raises(SystemExit) as stop:
        main()
    found = {row["check"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}
    assert stop.value.code == 1 and metrics(tmp_path / "runs/first-hour")[-1]["step"] == 50
    assert "0.786" in found["accuracy"]["meaning"] and "samples.jsonl" in found["accuracy"]["advice"]
    assert (found["accuracy"]["value"], found["accuracy"]["high"]) == pytest.approx((0, 3.8415 / 23.8415), abs=1e-4)
    expected = {"accuracy": "wrong", "memory": "unclear", "sampler_gap": "ok", "reward_spread": "wrong"}
    assert {check: found[check]["outcome"] for check in expected} == expected


def test_distillation_is_judged_by_its_divergence_and_needs_no_rewards(tiny_llada):
    distilling = ["teacher=self", "objective={name: distill}", "estimator=null", "rewards=[]", "sampling.cache=exact"]
    found = outcomes(*tiny_llada, *distilling, "training.max_steps=4")
    assert found.keys() == {"speed", "memory", "sampler_gap", "divergence_change"}
    rising = [{"teacher_divergence": value} for value in (1, 1.1, 0.9, 2, 2.1, 1.9)]
    assert [verdicts.divergence(each).outcome for each in (rising, rising[::-1])] == ["wrong", "ok"]


def test_a_sound_run_passes_and_a_broken_one_does_not(tiny_llada, monkeypatch):
    monkeypatch.setattr("rl_dlm.analysis.first_hour.matmul_flops", lambda *_: 1e6)
    sound = outcomes(*tiny_llada, "training.max_steps=12", "rewards=[math, rewards.py:letters]", published=0.05)
    assert {check for check, outcome in sound.items() if outcome != "ok"} == {"memory"}

    monkeypatch.setattr("rl_dlm.analysis.first_hour.matmul_flops", lambda *_: 1e15)
    faults = [
        "rewards=[rewards.py:fading]",
        "sampling.cache=dual",
        "estimator.cache=exact",
        "sampling.temperature=0.05",
    ]
    steps = ["training.max_steps=40", "objective.updates_per_batch=1", "training.prompts_per_step=2"]
    broken = outcomes(*tiny_llada, *faults, *steps, overwrite=True)
    assert {check for check, outcome in broken.items() if outcome == "wrong"} == {
        "speed",
        "sampler_gap",
        "reward_change",
    }


@pytest.mark.parametrize(
    ("right", "rows", "outcome"), [(156, 200, "ok"), (140, 200, "unclear"), (120, 200, "wrong"), (4, 4, "unclear")]
)
def test_accuracy_needs_its_whole_interval_on_one_side(right, rows, outcome):
    assert verdicts.accuracy([{"eval/accuracy": right / rows, "eval/rows": rows}], 0.786, "").outcome == outcome


def test_the_change_in_accuracy_has_newcombes_interval():
    """56 of 70 against 48 of 80 is the first example of Newcombe (1998), whose method 10 gives 0.0524 to 0.3339."""
    low, high = {"eval/accuracy": 48 / 80, "eval/rows": 80}, {"eval/accuracy": 56 / 70, "eval/rows": 70}
    rise, fall = verdicts.accuracy_change([low, high]), verdicts.accuracy_change([high, low])
    assert (rise.low, rise.high) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    assert (rise.outcome, fall.outcome) == ("ok", "wrong")


def test_a_steady_reward_is_seldom_said_to_fall():
    runs = np.random.default_rng(0).binomial(4, 0.75, size=(400, 25)) / 4
    assert np.mean([verdicts.reward([{"reward": r} for r in run]).outcome == "wrong" for run in runs]) < 0.05


@pytest.mark.parametrize(
    ("peak", "estimate", "capacity", "outcome"),
    [(21, 20, 25, "ok"), (24, 20, 80, "wrong"), (23, 23, 25, "wrong"), (21, None, 25, "ok"), (None, 20, 25, "unclear")],
)
def test_memory_is_held_against_the_estimate_and_the_card(peak, estimate, capacity, outcome):
    assert verdicts.memory(peak, estimate, capacity).outcome == outcome
