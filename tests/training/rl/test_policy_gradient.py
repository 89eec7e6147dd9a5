import copy

import numpy as np
import peft
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from layouts import FAMILIES, write_checkpoint
from oracles import MASK, PROMPTS, Plain, make_model
from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer, generate, load_model
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.errors import UserError
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.models.checkpoints.export import export_model
from rl_dlm.models.lora import add_lora
from rl_dlm.models.merging import lora_merged
from runs import assert_same_run, lines, metrics, train, trained_turns, trainer_for, weights

IDS = torch.tensor([PROMPTS[3]])


@pytest.mark.parametrize("micro_batches", [1, 5])
def test_one_update_is_the_policy_gradient_of_the_enumerated_elbo(tmp_path, micro_batches):
    model, seen = make_model(block_size=2), []
    plain = Plain(model)

    def reward(prompts, completion_ids, **_):
        seen.extend(zip(prompts, completion_ids, strict=True))
        return [float(sum(ids)) for ids in completion_ids]

    settings = {
        "estimator": "exact",
        "max_grad_norm": 0,
        "extra": {"optim": "sgd"},
        "gradient_accumulation_steps": micro_batches,
    }
    args = DiffusionGRPOConfig(
        output_dir=tmp_path,
        max_steps=1,
        prompts_per_step=2,
        learning_rate=1,
        sampling={"max_new_tokens": 4, "temperature": 1.3, "stop_at_eos": False},
        objective={"group_size": 3},
        **settings,
    )
    DiffusionGRPOTrainer(model, reward, args, [{"prompt": prompt} for prompt in PROMPTS[:2]]).train()

    rewards = torch.tensor([float(sum(ids)) for _, ids in seen]).view(2, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    (torch.stack([plain.elbo(*pair, temperature=1.3) / 4 for pair in seen]) * advantages.flatten()).mean().backward()
    for after, before in zip(model.backbone.parameters(), plain.backbone.parameters(), strict=True):
        torch.testing.assert_close(after, before + before.grad, atol=2e-5, rtol=1e-4)


def test_reward_rises(tmp_path):
    trainer_for(tmp_path, max_steps=15, sampling={"steps_per_block": 1}).train()
    rewards = [line["reward"] for line in metrics(tmp_path)]
    assert np.mean(rewards[-3:]) > 1.5 * np.mean(rewards[:3])


def test_the_ratio_to_a_separate_old_score_is_one_despite_lora_dropout(tmp_path, caplog):
    lora = peft.LoraConfig(r=2, lora_dropout=0.5, init_lora_weights=False)
    trainer = trainer_for(tmp_path, peft_config=lora, activation_checkpointing=True)
    old_policy = copy.deepcopy(trainer.policy).eval()
    trainer.train()
    samples = trained_turns(trainer)
    separate = Scorer(old_policy)([sample.plan for sample in samples]).log_probs
    torch.testing.assert_close(torch.cat([sample.old for sample in samples]), separate.detach())
    assert "dropout stays off" in caplog.text


def test_activation_checkpointing_runs_layers_again_and_changes_nothing(tmp_path):
    calls = {}
    for on in (False, True):
        trainer = trainer_for(tmp_path / str(on), peft_config=peft.LoraConfig(r=2), activation_checkpointing=on)
        seen = calls[on] = []
        norm = trainer.model.get_base_model().model.layers[1].input_layernorm
        norm.register_forward_hook(lambda *_, seen=seen: seen.append(torch.is_grad_enabled()))
        trainer.train()
    assert (sum(calls[False]), sum(calls[True])) == (1, 2)
    torch.testing.assert_close(weights(tmp_path / "True/final"), weights(tmp_path / "False/final"))


def test_lora_dropout_with_checkpointing_and_accumulation_is_the_plain_update(tmp_path):
    settings = {"max_steps": 2, "extra": {"adam_epsilon": 1e-4}}
    trainer_for(tmp_path / "plain", peft_config=peft.LoraConfig(r=2), **settings).train()
    settings |= {"activation_checkpointing": True, "gradient_accumulation_steps": 2}
    trainer_for(tmp_path / "all", peft_config=peft.LoraConfig(r=2, lora_dropout=0.5), **settings).train()
    torch.testing.assert_close(weights(tmp_path / "all/final"), weights(tmp_path / "plain/final"))


def test_sft_keeps_its_dropout_when_layers_run_again(workshop, tmp_path):
    common = ["training.gradient_accumulation_steps=2", "training.max_steps=2"]
    variants = (["lora.dropout=0.5", "training.activation_checkpointing=true"], ["lora.dropout=0.5"], [])
    checkpointed, kept, without = (
        weights(train(workshop, tmp_path / str(number), *common, *more, verb="sft") / "final")
        for number, more in enumerate(variants)
    )
    torch.testing.assert_close(checkpointed, kept)
    assert not all(torch.allclose(kept[name], without[name], atol=1e-4) for name in kept)


@pytest.mark.parametrize("lora", ["lora.r=2", "lora=null"])
def test_kl_starts_at_zero_from_a_converted_model(workshop, tmp_path, lora):
    causal = make_model()
    causal.backbone.save_pretrained(tmp_path / "causal")
    causal.tokenizer.save_pretrained(tmp_path / "causal")
    conversion = f"model={{name: {tmp_path}/causal, attention: block_causal, block_size: 4}}"
    sft = train(workshop, tmp_path / "sft", conversion, "training.max_steps=8", "training.save_steps=8", verb="sft")
    losses = [line["eval/loss"] for line in metrics(sft) if "eval/loss" in line]
    assert losses[-1] < losses[0]

    rl = train(workshop, tmp_path / "rl", f"model.name={sft}/final", lora, "training.max_steps=2")
    first, second = (line["kl"] for line in metrics(rl)[1:])
    assert first < 1e-10 < second
    assert load_model(rl / "final").spec == load_model(sft / "final").spec


def test_the_seed_decides_the_run_and_tensorboard_has_it(workshop, tmp_path):
    first = train(workshop, tmp_path / "a", "training.report_to=tensorboard", "training.eval_steps=2")
    assert_same_run(train(workshop, tmp_path / "b", "training.eval_steps=2"), first)
    assert metrics(train(workshop, tmp_path / "c", "training.seed=1"))[1]["reward"] != metrics(first)[1]["reward"]

    logged = lines(first / "metrics.jsonl")
    assert [(line["step"], "eval/reward" in line) for line in logged] == [(s, s % 2 == 0) for s in range(5)]
    assert logged[1].keys() >= {
        *("reward/digits", "kl", "clip_share", "grad_norm", "completion_length", "truncated_share"),
        *("no_spread_share", "tokens_per_pass", "seconds/rollout", "seconds/reward", "seconds/update"),
    }
    events = EventAccumulator(str(first / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("train/reward")] == pytest.approx([logged[s]["reward"] for s in (1, 3)])
    assert [e.step for e in events.Scalars("eval/reward")] == [0, 2, 4]


def test_groups_without_spread_cost_nothing_and_bring_a_warning(tmp_path, caplog):
    trainer = trainer_for(tmp_path, reward=lambda completions, **_: [1.0] * len(completions), max_steps=3)
    before, positions = trainer.policy.logits(IDS), []
    embeddings = trainer.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, x, y: positions.append(x[0].numel()) if y.requires_grad else None)
    trainer.train()
    assert positions == [1, 1, 1]
    assert torch.equal(before, trainer.policy.logits(IDS))
    assert "getting no gradient" in caplog.text


def test_later_updates_neither_sample_nor_score_the_old_policy(tmp_path):
    bodies = []
    for updates in (1, 3):
        trainer = trainer_for(tmp_path / str(updates), objective={"updates_per_batch": updates}, max_steps=updates)
        with counting_positions(trainer.policy) as (body, _):
            trainer.train()
        bodies.append(body)
    assert bodies[1] == bodies[0] + bodies[0][-1:] * 2
    assert metrics(tmp_path / "3")[-1]["clip_share"] > 0


def test_truncated_completions_can_be_left_out_of_the_loss(tmp_path):
    trainer = trainer_for(tmp_path, objective={"drop_truncated": True})
    trainer.train()
    share = metrics(tmp_path)[0]["truncated_share"]
    assert 0 < share < 1
    assert len(trained_turns(trainer)) == trainer._algorithm.batch.counts.completions == round(12 * (1 - share))


@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_the_cache_gap_is_zero_only_when_nothing_is_stale(tmp_path, cache):
    for steps in (1, 4):
        sampling = {"cache": cache, "steps_per_block": steps}
        trainer_for(tmp_path / str(steps), make_model("bidirectional"), sampling=sampling).train()
    assert metrics(tmp_path / "1")[0]["cache_gap"] < 1e-4 < metrics(tmp_path / "4")[0]["cache_gap"]


def test_merged_rollouts_skip_the_adapters_and_leave_the_base_bit_for_bit():
    model = make_model()
    add_lora(model, peft.LoraConfig(r=2, init_lora_weights=False))
    expected, before, calls = generate(model, PROMPTS[:2]), copy.deepcopy(model.state_dict()), []
    for name, module in model.named_modules():
        if "lora_A" in name:
            module.register_forward_hook(lambda *_: calls.append(1))
    with lora_merged(model):
        assert [r.response_ids for r in generate(model, PROMPTS[:2])] == [r.response_ids for r in expected]
    assert not calls
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_small_full_weight_updates_survive_bfloat16(tmp_path):
    model = make_model().bfloat16()
    before = model.backbone.lm_head.weight.detach().float()
    trainer_for(tmp_path, model, learning_rate=1e-6).train()
    moved = (model.backbone.lm_head.weight - before).abs() > 0
    assert moved[torch.arange(len(moved)) != MASK].float().mean() > 0.9


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_its_logits_through_training_saving_and_export(tmp_path, family):
    folder = write_checkpoint(family, tmp_path / family)
    attention = "block_causal" if family == "a2d_qwen3" else None
    model = load_model(folder, block_size=4, attention=attention)
    before = model.logits(IDS)

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    trainer_for(tmp_path / "run", model, reward, peft.LoraConfig(r=2), max_steps=2).train()
    trained = model.logits(IDS)
    assert (trained - before).abs().max() > 0.05
    torch.testing.assert_close(load_model(tmp_path / "run/final").logits(IDS), trained, atol=5e-4, rtol=0)
    export_model(str(tmp_path / "run/final"), tmp_path / "merged")
    torch.testing.assert_close(load_model(tmp_path / "merged").logits(IDS), trained, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"report_to": "nowhere"}, "not installed"),
        ({"eval_steps": 5}, "held-out rows"),
        ({"sampling": {"temperature": 0}}, "nothing to explore"),
        ({"max_stpes": 5}, "Did you mean 'max_steps'"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        trainer_for(tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_the_reference_scores_a_batch_once_however_many_updates_it_gets(tmp_path):
    trainer, passes = trainer_for(tmp_path, objective={"kl_weight": 0.1, "updates_per_batch": 3}, max_steps=6), []
    head = trainer._algorithm.setup.reference.frozen.backbone.lm_head
    head.register_forward_hook(lambda *_: passes.append(trainer.state.global_step))
    trainer.train()
    assert passes == [0, 3]
