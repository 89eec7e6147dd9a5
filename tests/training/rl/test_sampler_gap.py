from contextlib import contextmanager

import numpy as np
import peft
import pytest

from oracles import KINDS, Plain, make_model
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.training.backends import base as backend
from rl_dlm.training.rl import sampler_gap
from runs import metrics, trainer_for


@pytest.mark.parametrize("kind", KINDS)
def test_a_sampler_that_follows_the_policy_has_no_gap(kind, tmp_path, caplog):
    trainer_for(tmp_path, make_model(kind), max_steps=3, sampling={"temperature": 0.7}).train()
    for line in metrics(tmp_path):
        assert line["sampler_gap"] < 1e-4 and "cache_gap" not in line
        assert 0 < line["entropy"] < np.log(12)
    assert "sampler_gap" not in caplog.text


def test_a_sampler_that_misses_the_update_is_seen_and_warned_of_once(tmp_path, monkeypatch, caplog):
    @contextmanager
    def base_alone(model, copies):
        with model.backbone.disable_adapter():
            yield

    monkeypatch.setattr(backend, "lora_merged", base_alone)
    trainer_for(tmp_path, peft_config=peft.LoraConfig(r=4), max_steps=8, learning_rate=0.05).train()
    first, *later = (line["sampler_gap"] for line in metrics(tmp_path))
    assert first < 1e-4 and np.mean(later) > 0.3
    assert caplog.text.count("sampler_gap is") == 1


@pytest.mark.parametrize("scoring_cache", ["exact", "dual"])
def test_the_gap_of_a_cache_estimates_the_distance_to_uncached_passes(scoring_cache, tmp_path, monkeypatch, caplog):
    model, sampled, measure = make_model("bidirectional"), [], sampler_gap.SamplerGap.__call__
    plain = Plain(model)
    monkeypatch.setattr(sampler_gap, "BUDGET", 100)
    monkeypatch.setattr(
        sampler_gap.SamplerGap,
        "__call__",
        lambda self, groups: sampled.extend([each.reply for each in g] for g in groups) or measure(self, groups),
    )
    sampling = {"cache": "dual", "max_new_tokens": 4, "steps_per_block": 2}  # so that two steps are all
    trainer_for(tmp_path, model, sampling=sampling, estimator={"cache": scoring_cache}).train()
    gaps = []
    for rollout in (rollout for group in sampled for rollout in group):
        for index, step in enumerate(rollout.reveal_steps):
            ids = np.where(np.array(rollout.reveal_steps) < step, rollout.response_ids, model.spec.mask_id).tolist()
            exact = plain.log_probs(rollout.prompt_ids, rollout.prompt_ids + ids)[
                index - 4, rollout.response_ids[index]
            ]
            gaps.append(abs(exact.item() - rollout.log_probs[index]))
    (line,) = metrics(tmp_path)
    assert line["sampler_gap"] == (line["cache_gap"] if scoring_cache == "exact" else pytest.approx(0, abs=1e-5))
    assert line["cache_gap"] == pytest.approx(np.mean(gaps), abs=1e-4)
    assert line["cache_gap"] > 0.01
    assert ("off-policy" in caplog.text) == (scoring_cache == "exact")


@pytest.mark.parametrize(
    ("kind", "cache"), [("block_causal", "exact"), ("bidirectional", "exact"), ("bidirectional", "dual")]
)
def test_the_gaps_take_under_3_percent_of_a_batchs_positions(kind, cache, tmp_path, monkeypatch):
    model, spent, measure = make_model(kind), [], sampler_gap.SamplerGap.__call__

    def counted(*arguments):
        with counting_positions(model) as (body, _):
            result = measure(*arguments)
        spent.extend(body)
        return result

    monkeypatch.setattr(sampler_gap.SamplerGap, "__call__", counted)
    sampling = {"cache": cache, "max_new_tokens": 16, "stop_at_eos": False}
    trainer = trainer_for(
        tmp_path, model, sampling=sampling, estimator={"cache": cache}, prompts_per_step=8, max_steps=3
    )
    with counting_positions(model) as (body, _):
        trainer.train()
    assert 0 < sum(spent) < 0.03 * sum(body)
