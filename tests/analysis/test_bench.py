import pytest
import torch

from oracles import PROMPTS, Plain, gradient, make_model
from rl_dlm import SamplingConfig, estimate_log_likelihood, generate
from rl_dlm.analysis.bench import baselines
from rl_dlm.analysis.bench.baselines import block_pass, uncached_sampling
from rl_dlm.analysis.bench.config import BenchConfig
from rl_dlm.analysis.bench.measurements import measure_model
from rl_dlm.analysis.meter import measure
from rl_dlm.training.rl.policy_gradient import PolicyGradient

SIZES = {"prompts": 2, "group_size": 3, "prompt_tokens": 8, "new_tokens": 12, "block_size": 4, "steps_per_block": 3}
CONFIG = BenchConfig(model="", dtype="float32", lora_rank=2, positions_per_pass=8192, repeats=1, **SIZES)


@pytest.mark.parametrize("kind", ["block_causal", "bidirectional"])
def test_the_baselines_compute_what_the_product_does(kind):
    model, prompt = make_model(kind), PROMPTS[3]
    texts, _ = uncached_sampling(model, torch.tensor([prompt]), 12, 4, 3, None)
    (rollout,) = generate(
        model, [prompt], SamplingConfig(max_new_tokens=12, steps_per_block=3, temperature=0, stop_at_eos=False)
    )
    assert texts[0, 8:].tolist() == rollout.response_ids
    score = block_pass(model, texts, slice(12, 16), torch.tensor([[True, False, False, True]]))
    torch.testing.assert_close(
        score[0], 2 * Plain(model).view_score(prompt, rollout.response_ids, range(12, 16), [12, 15])
    )


@pytest.mark.parametrize("kind", ["block_causal", "bidirectional"])
def test_counted_positions_meet_the_floor(kind):
    rows = list(measure_model(make_model(kind), CONFIG))
    assert len(rows) == (6 if kind == "block_causal" else 8)
    *parts, step, d1_step = rows
    assert [row["positions"] for row in parts] == [row["floor_positions"] for row in parts]
    rollout, *_, one_pass, by_block = parts
    assert rollout["head_positions"] == rollout["floor_head_positions"] == 6 * 3 * (4 + 2 + 1)
    assert [row["baseline_positions"] for row in (rollout, one_pass, by_block)] == [6 * 20 * n for n in (9, 1, 3)]
    assert all(0 < row["host_share"] <= 1 for row in parts)
    assert 30 < rollout["operations_per_pass"] < 250 < one_pass["operations_per_pass"] < 1000
    # Two updates: a pass for each of three blocks in each, or d1's pass of the old policy and one of the new.
    assert [row["baseline_positions"] for row in (step, d1_step)] == [6 * 20 * (9 + 2 * n) for n in (3, 2)]
    # Beyond the floor, the loop scores two steps of one rollout for the sampler's gap.
    beyond = step["positions"] - step["floor_positions"]
    assert beyond <= 4 * 20
    # Without an approximate cache, a CPU may go below it: rollouts that begin alike share passes.
    assert beyond > (0 if kind == "bidirectional" else -0.1 * step["floor_positions"])


@pytest.mark.parametrize(("kind", "rank"), [("block_causal", 0), ("bidirectional", 2), ("encoder", 2)])
def test_the_step_is_the_training_loops(kind, rank, monkeypatch):
    steps, step = [], PolicyGradient.step
    monkeypatch.setattr(
        PolicyGradient, "step", lambda self, number, notify: steps.append(number) or step(self, number, notify)
    )
    config = CONFIG.model_copy(update={"only": ("step",), "lora_rank": rank, "repeats": 2, "updates_per_batch": 3})
    rows = list(measure_model(make_model(kind), config))
    assert steps == [0, 1, 2] * 2 and [row["baseline"] for row in rows] == ["plain step", "d1 step"]
    assert rows[0]["cache"] == ("dual" if kind == "bidirectional" else "exact")


def test_the_d1_baseline_has_the_gradient_of_mean_field_with_token_grpo(monkeypatch):
    monkeypatch.setattr(baselines, "D1_PROMPT_NOISE", 0)
    model, texts, advantages = make_model("bidirectional"), [[3, 1, 4, 1, 5], [3, 1, 9, 2, 6]], torch.tensor([1, -0.5])
    estimator = {"name": "mean_field", "options": {"prompt_noise": 0}}
    ours = estimate_log_likelihood(model, [text[:2] for text in texts], [text[2:] for text in texts], estimator)
    for loss in baselines.d1_losses(model, torch.tensor(texts), 2, advantages, 2, torch.Generator()):
        torch.testing.assert_close(gradient(loss, model.backbone), gradient(-ours @ advantages / 6, model.backbone))


def test_works_take_turns():
    model, calls = make_model(), []

    def work(length):
        calls.append(length)
        model.logits(torch.zeros(1, length, dtype=torch.long))

    read = measure(model, {"short": lambda: work(2), "long": lambda: work(5)}, 3)
    assert calls == [2, 5] * 3
    assert [(len(reading.turns), reading.positions) for reading in read.values()] == [(3, 2), (3, 5)]
