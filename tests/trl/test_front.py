"""What a script that was written for TRL meets."""

import dataclasses
import json
import re
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset, DatasetDict

from documented import PAGE, blocks
from layouts import write_checkpoint
from oracles import PROMPTS, make_model
from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer, load_model
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.trl.names import FIXED, MOVED
from runs import digits, lines, metrics, train, trainer_for, weights

ROWS, IDS = [{"prompt": prompt} for prompt in PROMPTS], torch.tensor([PROMPTS[3]])
SMALL = {"max_steps": 1, "prompts_per_step": 2, "num_generations": 3, "max_completion_length": 8, "learning_rate": 0.01}


def test_trls_names_are_our_keys():
    theirs = DiffusionGRPOConfig(
        "out",
        num_generations=4,
        num_iterations=2,
        beta=0.04,
        epsilon=0.1,
        mask_truncated_completions=True,
        max_completion_length=64,
        temperature=0.7,
        top_k=0,
        epsilon_high=None,
        max_steps=-1,
        gradient_checkpointing=True,
        num_generations_eval=2,
        optim="adafactor",
        remove_unused_columns=False,
        eval_strategy="steps",
        logging_steps=5,
        lr_scheduler_type="constant_with_warmup",
        sampling={"order": "random"},
    )
    objective = {"group_size": 4, "updates_per_batch": 2, "kl_weight": 0.04, "clip": 0.1, "drop_truncated": True}
    assert theirs == DiffusionGRPOConfig(
        output_dir="out",
        objective=objective,
        sampling={"max_new_tokens": 64, "temperature": 0.7, "order": "random"},
        activation_checkpointing=True,
        eval={"samples": 2},
        extra={"optim": "adafactor"},
        logging_steps=5,
        eval_steps=5,
        eval_strategy="steps",
    )


def test_every_argument_of_trls_own_is_taken_or_refused_with_advice_and_the_page_lists_those_taken():
    for field in dataclasses.fields(trl.GRPOConfig):
        try:
            DiffusionGRPOConfig(**{field.name: None if field.default is dataclasses.MISSING else field.default})
        except UserError as error:
            assert "unknown key" not in str(error), field.name
    assert {*MOVED, *FIXED} <= {field.name for field in dataclasses.fields(trl.GRPOConfig)}
    assert not [name for name in MOVED if f"`{name}`" not in PAGE]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"per_device_train_batch_size": 4}, "Set prompts_per_step.*splits that batch"),
        ({"num_generations": 1}, "(?s)group_size must be at least 2.*num_generations sets objective.group_size"),
        ({"num_generation": 4}, "Did you mean 'num_generations'"),
        ({"epsilon": 0.1, "loss_type": "sapo"}, "(?s)no use for `clip`.*epsilon sets objective.clip"),
        ({"beta": 0.1, "objective": {"kl_weight": 0.2}}, "same setting"),
        ({"fp16": True}, "Use bf16"),
        ({"save_strategy": "epoch"}, "Use 'steps'"),
        ({"importance_sampling_level": "token"}, "trajectory"),
        ({"vllm_importance_sampling_correction": False, "vllm_importance_sampling_clip_max": 2}, "no effect"),
        ({"model_init_kwargs": {"atention": "bidirectional"}}, "Did you mean 'attention'"),
    ],
)
def test_refusals_say_what_to_use(settings, message):
    with pytest.raises(UserError, match=message):
        DiffusionGRPOConfig(**settings)


def test_accumulation_alone_brings_a_warning(caplog):
    DiffusionGRPOConfig(gradient_accumulation_steps=4, prompts_per_step=8)
    assert not caplog.text
    DiffusionGRPOConfig(gradient_accumulation_steps=4)
    assert "splits each update's 16 prompts" in caplog.text


def test_the_pages_config_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("python")[-1], names := {})
    DiffusionGRPOTrainer(make_model(), digits, names["args"].model_copy(update={"max_steps": 2}), ROWS).train()
    assert metrics(tmp_path / "runs/ported")[1]["kl"] > 0


def test_epochs_and_logging_steps(tmp_path):
    settings = SMALL | {"max_steps": -1, "num_train_epochs": 1.2, "num_iterations": 2, "logging_steps": 4}
    trainer = DiffusionGRPOTrainer(make_model(), digits, DiffusionGRPOConfig(tmp_path, **settings), ROWS)
    trainer.train()
    steps, (report,) = metrics(tmp_path), [line for line in trainer.state.log_history if "loss" in line]
    assert len(steps) == 6 and ["reward" in line for line in steps] == [True, False] * 3
    assert report["step"] == 4 and report["grad_norm"] != steps[3]["grad_norm"]
    assert report["reward"] == pytest.approx((steps[0]["reward"] + steps[2]["reward"]) / 2)


@pytest.mark.parametrize("by_name", [False, True])
def test_bf16_computes_in_bfloat16(workshop, tmp_path, by_name):
    model, seen = workshop / "block_causal" if by_name else make_model(), set()
    trainer = trainer_for(tmp_path, model=model, bf16=True)
    trainer.model.lm_head.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    trainer.train()
    assert seen == {torch.bfloat16}


def test_weighted_callables(tmp_path):
    def length(completions, **_):
        return list(map(len, completions))

    trainer_for(tmp_path / "a", reward=[digits, length], reward_weights=[2, -0.5]).train()
    trainer_for(tmp_path / "b", reward=[{"name": digits, "weight": 2}, {"name": length, "weight": -0.5}]).train()
    (line,) = metrics(tmp_path / "a")
    assert line["reward"] == pytest.approx(2 * line["reward/digits"] - 0.5 * line["reward/length"])
    assert [line] == metrics(tmp_path / "b")
    with pytest.raises(UserError, match="1 weights for 2 rewards"):
        trainer_for(tmp_path, reward=[digits, length], reward_weights=[1])


def test_each_evaluation_set_has_the_figures_that_it_has_alone(tmp_path):
    def evaluate(sets):
        return DiffusionGRPOTrainer(make_model(), digits, DiffusionGRPOConfig(tmp_path, **SMALL), ROWS, sets).evaluate()

    both = evaluate(DatasetDict(short=Dataset.from_list(ROWS[:2]), long=Dataset.from_list(ROWS[2:])))
    short, long = (evaluate(rows)["eval_reward"] for rows in (ROWS[:2], ROWS[2:]))
    assert (both["eval_short_reward"], both["eval_long_reward"], both["eval_long_rows"]) == (short, long, 3)
    assert both["eval_reward"] == pytest.approx((2 * short + 3 * long) / 5) and short != long


@pytest.mark.parametrize("changed", [False, True])
def test_a_loaded_model_trains_as_its_folder_does_and_its_adapter_opens(workshop, tmp_path, changed):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(workshop / "block_causal")
    if changed:
        loaded.model.norm.weight.data[-1] += 0.5
    trainer = trainer_for(tmp_path / "loaded", model=loaded, peft_config=peft.LoraConfig(r=2))
    trainer.train()
    assert trainer.model.get_base_model() is loaded and (tmp_path / "loaded/final/base").exists() == changed
    torch.testing.assert_close(
        load_model(tmp_path / "loaded/final").logits(IDS), trainer.policy.logits(IDS), atol=1e-4, rtol=0
    )
    if not changed:
        trainer_for(tmp_path / "named", model=workshop / "block_causal", peft_config=peft.LoraConfig(r=2)).train()
        torch.testing.assert_close(weights(tmp_path / "loaded/final"), weights(tmp_path / "named/final"))


def test_a_model_from_no_files_is_described_by_arguments(tmp_path):
    model = make_model("bidirectional")
    expected, described = model.logits(IDS), {"mask_token": 11, "stop_tokens": [10], "logit_shift": False}

    def trainer(tokenizer, **given):
        args = DiffusionGRPOConfig(tmp_path, **SMALL, model_init_kwargs=described | given)
        return DiffusionGRPOTrainer(model.backbone, digits, args, ROWS, processing_class=tokenizer)

    with pytest.raises(UserError, match="processing_class"):
        trainer(None)
    with pytest.raises(UserError, match=r"Set `attention`"):
        trainer(model.tokenizer)
    torch.testing.assert_close(trainer(model.tokenizer, attention="bidirectional").policy.logits(IDS), expected)


@pytest.mark.parametrize("family", ["llada", "llada2"])
def test_a_model_of_its_authors_class_is_copied_into_the_stock_one(tmp_path, caplog, family):
    folder = write_checkpoint(family, tmp_path / "model")
    values = json.loads((folder / "config.json").read_text())

    class AuthorsConfig(transformers.PreTrainedConfig):
        model_type = values["model_type"]

    class AuthorsModel(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(AuthorsConfig(**values, name_or_path=str(folder)))
            self.anchor = torch.nn.Parameter(torch.zeros(1))

        def state_dict(self):
            return weights(folder)

    trainer = trainer_for(tmp_path / "run", model=AuthorsModel(), peft_config=peft.LoraConfig(r=2))
    torch.testing.assert_close(trainer.policy.logits(IDS), load_model(folder).logits(IDS))
    assert "that copy is trained" in caplog.text and trainer.policy.source.base.name == str(folder)


def test_errors_name_the_trainers_arguments(tmp_path):
    trainer_for(tmp_path).train()
    args = DiffusionGRPOConfig(tmp_path, **SMALL)
    adapted = make_model().backbone
    adapted.add_adapter(peft.LoraConfig(r=2))
    for attempt, message in [
        (lambda: DiffusionGRPOTrainer(adapted, digits, args, ROWS), "has an adapter"),
        (lambda: DiffusionGRPOTrainer(make_model(), digits, args, ROWS, optimizers=()), "Assign trainer.optimizer"),
        (lambda: trainer_for(tmp_path, eval_strategy="no", held_out=True), "Remove one of the two"),
        (lambda: trainer_for(tmp_path).train(), "takes resume_from_checkpoint and overwrite"),
        (lambda: DiffusionGRPOTrainer(make_model(), digits, args), "in Python train_dataset"),
        (lambda: trainer_for(tmp_path, eval_steps=2), "eval_steps.* in Python eval_dataset"),
        (lambda: DiffusionGRPOTrainer(make_model(), digits, args, {"train": ROWS}), "holds 'train'.*one split"),
        (lambda: DiffusionGRPOTrainer(torch.nn.Linear(1, 1), digits, args, ROWS), "`model` is a Linear"),
    ]:
        with pytest.raises(UserError, match=message):
            attempt()


def test_the_quick_start_trains(workshop, tmp_path, monkeypatch):
    """On a tiny chat model that answers 1 or 2 at random. The run's 100 steps are cut to 6."""
    model = make_model()
    model.tokenizer.add_tokens(["\\boxed{1}", "\\boxed{2}"])
    model.backbone.resize_token_embeddings(len(model.tokenizer), mean_resizing=False)
    model.tokenizer.chat_template = "{{ messages[0].content }}"
    save_model(model, tmp_path / "new")
    (tmp_path / "replies.csv").write_text("prompt,completion\n1234,\\boxed{1}\n1234,\\boxed{2}\n")
    warm = [f"model.name={tmp_path}/new", f"data={{train: {tmp_path}/replies.csv}}", "lora=null", "rewards=[]"]
    warm += ["training.max_steps=60", "training.save_steps=60", "training.prompts_per_step=8"]
    folder = train(workshop, tmp_path / "warm", *warm, verb="sft") / "final"
    row = {"prompt": [{"role": "user", "content": "1234"}], "solution": "$1$"}
    (tmp_path / "problems.jsonl").write_text(json.dumps(row))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "argv", ["", str(folder), "problems.jsonl"])
    monkeypatch.setattr(
        DiffusionGRPOTrainer,
        "_has_next_step",
        lambda self, begin=DiffusionGRPOTrainer._has_next_step: begin(self) and self.state.global_step < 6,
    )
    runpy.run_path(str(Path(__file__).parents[2] / "examples/trl_quick_start.py"))

    def odds(name):
        logits = load_model(name).logits([[1, 2, 3, 4, *[11] * 4]])[0, 4]
        return (logits[-2] - logits[-1]).item()

    assert 0.2 < metrics(tmp_path / "runs/default")[0]["reward"] < 0.8
    assert odds(tmp_path / "runs/default/final") > odds(folder) + 0.003  # six steps at a rate of 1e-5
    assert re.fullmatch(r"\\boxed\{[12]\}", lines(tmp_path / "runs/default/samples.jsonl")[0]["completion"])
