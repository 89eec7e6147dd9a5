"""A user's own loss, advantage and order."""

from functools import partial

import numpy as np
import pytest
import torch
import yaml

from documented import blocks, write_examples
from oracles import MASK, PROMPTS, Plain, make_model
from rl_dlm import DiffusionGRPOConfig, SamplingConfig, generate
from rl_dlm.errors import UserError
from rl_dlm.recipe.load import load_recipe
from rl_dlm.training.dry_run.report import dry_run_report
from rl_dlm.training.from_recipe import run
from runs import assert_same_run, lines, metrics, trainer_for, weights

SGD = {"extra": {"optim": "sgd"}, "max_grad_norm": 0, "learning_rate": 0.1}


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    return write_examples(tmp_path_factory.mktemp("examples"))


def updated(folder, **settings):
    trainer_for(folder, **SGD | settings).train()
    return weights(folder / "final")


def reinforce(batch):
    return -batch.advantages * batch.new.total() / batch.new.lengths


@pytest.mark.parametrize("kind", ["block_causal_shifted", "bidirectional"])
@pytest.mark.parametrize("split", [{}, {"gradient_accumulation_steps": 5, "positions_per_pass": 40}])
def test_reinforce_and_leftmost_give_the_gradient_of_grpo_with_left_to_right(tmp_path, mine, kind, split):
    ours = updated(tmp_path / "ours", model=make_model(kind), sampling={"order": "left_to_right"})
    own = {"objective": {"name": f"{mine}:reinforce"}, "sampling": {"order": f"{mine}:leftmost"}}
    torch.testing.assert_close(
        updated(tmp_path / "own", model=make_model(kind), **own, **split), ours, atol=1e-6, rtol=0
    )
    assert (ours["lm_head.weight"] - make_model(kind).backbone.lm_head.weight).abs().max() > 1e-3


def test_the_pages_recipe_trains_from_another_folder_and_every_function_on_it_runs(workshop, tmp_path, monkeypatch):
    write_examples(tmp_path)
    recipe = load_recipe(workshop / "recipe.yaml", ["training.max_steps=2"]).resolved()
    recipe |= yaml.safe_load(blocks("yaml")[0])
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    monkeypatch.chdir(workshop)

    def start(name, *overrides):
        short = ["sampling.max_new_tokens=8", f"training.output_dir={tmp_path / name}", *overrides]
        return load_recipe(tmp_path / "recipe.yaml", short)

    assert dry_run_report(start("sized"), "train")["memory_gb"]["update"] > 0
    group = [line for line in lines(run(start("page"), "train") / "samples.jsonl") if line["split"] == "train"][:8]
    rewards = np.array([line["reward"] for line in group])
    assert [line["advantage"] for line in group] == pytest.approx([np.sign(r - rewards).mean() for r in rewards])
    order = f"sampling.order={tmp_path}/mine.py:noisy_top_probability"
    assert metrics(run(start("bonus", f"objective={tmp_path}/mine.py:with_bonus", order), "train"))[1]["policy_entropy"]
    early = f"objective.advantage={tmp_path}/mine.py:early"
    _, first, second = metrics(run(start("kl", f"objective={tmp_path}/mine.py:anchored", early), "train"))
    assert first["drift"] == 0 != second["drift"] and "kl" not in second


def test_a_mean_over_tokens_is_dapos(tmp_path, mine):
    split = {"estimator": "trajectory", "gradient_accumulation_steps": 3}
    own = updated(tmp_path / "own", objective={"name": f"{mine}:with_bonus", "options": {"bonus": 0}}, **split)
    torch.testing.assert_close(own, updated(tmp_path / "dapo", estimator="trajectory", loss_type="dapo"))


def test_kl_weight_adds_grpos_term_to_a_loss_that_does_not_take_it(tmp_path):
    runs = {"grpo": {"kl_weight": 5}, "own": {"name": reinforce, "kl_weight": 5}, "none": {"name": reinforce}}
    ours, own, none = (updated(tmp_path / name, objective=each, max_steps=2) for name, each in runs.items())
    torch.testing.assert_close(own, ours, atol=1e-5, rtol=0)
    assert (none["lm_head.weight"] - ours["lm_head.weight"]).abs().max() > 1e-3


def test_a_loss_that_takes_kl_weight_is_given_the_sections_even_if_that_is_zero(mine):
    given = [{}, {"kl_weight": 0}, {"options": {"kl_weight": 2}}]
    for section, expected in zip(given, (0.05, 0, 2), strict=True):
        objective = DiffusionGRPOConfig(objective={"name": f"{mine}:anchored", **section}).objective
        stored = DiffusionGRPOConfig(objective=objective.model_dump()).objective
        assert objective.kl_weight == stored.resolved_options["kl_weight"] == expected


def test_a_loss_sees_every_completion_and_entropies_with_their_gradient(tmp_path):
    model, seen = make_model("bidirectional"), []
    plain = Plain(model)

    def entropy(batch):
        seen.append((len(batch.advantages), batch.completion_count, batch.token_count))
        values = batch.new.sum_by_plan(batch.new.entropies)
        return values, {"entropy": values, "size": len(values)}

    settings = {"estimator": {"name": "mean_field", "options": {"prompt_noise": 0}}, "prompts_per_step": 5}
    settings |= {"sampling": {"temperature": 0.7, "stop_at_eos": False}, "gradient_accumulation_steps": 3}
    after = updated(
        tmp_path, model=model, reward=lambda completions, **_: [1] * 20, objective={"name": entropy}, **settings
    )
    assert seen == [(6, 20, 160), (7, 20, 160), (7, 20, 160)]

    logits = (plain.log_probs(prompt, prompt + [MASK] * 8, 0.7)[-8:] for prompt in PROMPTS)
    kept = [token for token in range(13) if token != MASK]
    expected = sum(torch.distributions.Categorical(logits=each[:, kept]).entropy().sum() for each in logits) / 5
    expected.backward()
    for name, before in plain.backbone.named_parameters():
        torch.testing.assert_close(after[name], before - 0.1 * before.grad, atol=1e-5, rtol=0)
    (line,) = metrics(tmp_path)
    assert (line["loss/entropy"], line["size"]) == pytest.approx((expected.item(), (36 + 49 + 49) / 20), rel=1e-5)
    assert line["entropy"] < 3


@pytest.mark.parametrize(
    "settings", [{}, {"threshold": 0.3}, {"multi_block": {"edit_threshold": 0.5}, "threshold": 0.4}]
)
@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("random", lambda step: step.noise),
        ("left_to_right", lambda step: 2**40 - np.arange(len(step.tokens))),
        ("left_to_right", lambda step: torch.zeros_like(step.positions, dtype=torch.bool)),
        ("entropy", lambda step: (step.log_probs.exp() * step.log_probs).sum(-1)),
    ],
)
def test_an_own_order_can_be_each_built_in_one(name, order, settings):
    model, sizes = make_model(), {"max_new_tokens": 9, "temperature": 1.3, "batch_size": 7, **settings}
    own, ours = (generate(model, PROMPTS, SamplingConfig(order=each, **sizes), 2) for each in (order, name))
    assert [(r.response_ids, r.reveal_steps) for r in own] == [(r.response_ids, r.reveal_steps) for r in ours]


def test_an_order_sees_the_drawn_tokens_and_pays_for_log_probs_only_if_it_reads_them():
    steps = []

    def confidence(step):
        steps.append(step)
        assert "log_probs" not in vars(step)
        return step.log_probs.gather(1, step.tokens[:, None])[:, 0]

    own, ours = (
        generate(make_model(), PROMPTS, SamplingConfig(order=o, max_new_tokens=8)) for o in (confidence, "confidence")
    )
    assert own == ours and steps[0].positions.tolist() == [2, 3]


FAULTS = [
    ("name", lambda batch: reinforce(batch).mean(), r"must return a tensor of shape \[\d+\].*the shape \[\]"),
    ("name", lambda batch: batch.new.log_probs, "must return a tensor of shape"),
    ("name", lambda batch: None, "It returned None"),
    ("name", lambda batch: reinforce(batch) / 0, "not finite"),
    ("name", lambda batch: batch.advantages, "no gradient"),
    ("name", lambda batch: batch.new.total().exp().clamp_(0.8, 1.2), "cannot be differentiated: .*inplace"),
    ("name", lambda batch: (batch.new.total() - batch.old.total()).square().sqrt(), "gradient that is not finite"),
    ("name", lambda batch: (reinforce(batch), {"odd": batch.new.log_probs}), "metric 'odd' one number"),
    ("name", lambda batch: (reinforce(batch), {"odd": float("nan")}), "metric 'odd' a value that is not finite"),
    ("name", lambda batch: batch.reference.total(), r"AttributeError in test_user_functions.py, line \d+.*kl_weight"),
    ("advantage", lambda rewards: rewards[:1], "for each of a group's 4 rewards"),
    ("advantage", lambda rewards: rewards + np.nan, "not finite"),
    ("advantage", lambda rewards: {}["gone"], "raised KeyError"),
    ("order", lambda step: step.log_probs, "for each of the . masked positions"),
    ("order", lambda step: "left", "returned 'left'"),
    ("order", lambda step: step.noise / 0, "not finite"),
]
HEALTHY = {"name": reinforce, "advantage": lambda rewards: rewards - rewards.mean(), "order": lambda step: step.noise}


@pytest.mark.parametrize(("key", "fault", "message"), FAULTS)
def test_a_faulty_function_is_named_and_the_run_saves_and_resumes(tmp_path, key, fault, message):
    def trainer(folder, faulty_step):
        def unlucky(inputs):
            return (fault if made.state.global_step == faulty_step else HEALTHY[key])(inputs)

        section = {"sampling" if key == "order" else "objective": {key: unlucky}}
        made = trainer_for(tmp_path / folder, max_steps=2, gradient_accumulation_steps=2, **section)
        return made

    with pytest.raises(UserError, match=rf"unlucky.*{message}.* Saved .*checkpoint-1\..*resume_from_checkpoint=True"):
        trainer("run", 1).train()
    if "not finite" in message:
        trainer("run", None).train(resume_from_checkpoint=True)
        trainer("unbroken", None).train()
        assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_resume_refuses_another_callable(tmp_path):
    def scaled(batch, **options):
        return options["scale"] * reinforce(batch)

    trainer_for(tmp_path, objective={"name": partial(scaled, scale=1)}).train()
    with pytest.raises(UserError, match=r"objective.name: .*scaled\(scale=1\)' -> .*scaled\(scale=2\)'"):
        trainer_for(tmp_path, objective={"name": partial(scaled, scale=2)}, max_steps=2).train(True)
    trainer_for(tmp_path / "options", objective={"name": scaled, "options": {"scale": 1}}).train()
    assert_same_run(tmp_path / "options", tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"objective": {"name": "{mine}:reinforce", "options": {"scal": 1}}},
            "scal: unknown key. Did you mean 'scale'",
        ),
        ({"objective": {"name": "{mine}:with_bonus", "options": {"bonus": "much"}}}, "bonus: Input should be a valid"),
        ({"objective": {"name": "{mine}:reinforce", "clip": 0.1}}, "no use for `clip`"),
        ({"objective": {"name": "{mine}:reinfoce"}}, "Did you mean 'reinforce'"),
        ({"objective": {"name": "gpro"}}, "unknown objective 'gpro'. Did you mean 'grpo'"),
        ({"objective": {"advantage": 3}}, "unknown advantage 3"),
        ({"sampling": {"order": "{mine}:leftmost", "compile": True}}, "runs eagerly"),
        ({"sampling": {"order": "{mine}:leftmost", "engine": "vllm"}}, "vllm engine has only"),
        ({"sampling": {"order": "fork"}}, "Set `threshold`"),
    ],
)
def test_refusals(mine, settings, message):
    with pytest.raises(UserError, match=message):
        DiffusionGRPOConfig(**yaml.safe_load(yaml.safe_dump(settings).replace("{mine}", str(mine))))
