"""VRPO, and the layouts of its data."""

import json
from math import log

import pytest
import torch
from trl import maybe_extract_prompt

from layouts import write_checkpoint
from oracles import STOP, Plain
from rl_dlm import estimate_log_likelihood, load_model
from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.errors import UserError
from runs import assert_same_run, metrics, train, weights


def pairs(path, count, start=0):
    """The chosen reply has three of the digits 5 to 9. The rejected one has two others, and so starts out likelier."""
    rows = [(f"{n * 37 % 10000:04}", f"{5 + n % 5}{5 + n % 3}5", f"{n % 5}{n % 4}") for n in range(start, count)]
    path.write_text("\n".join(["prompt,chosen,rejected", *map(",".join, rows)]))
    return path


def vrpo(workshop, folder, *overrides, **flags):
    folder.parent.mkdir(exist_ok=True)
    data = f"data={{train: {pairs(folder.parent / 'a.csv', 40)}, eval: {pairs(folder.parent / 'b.csv', 60, 40)}}}"
    settings = [
        "objective=vrpo",
        "rewards=[]",
        "estimator={name: sequence, options: {draws: 3}}",
        "training.save_steps=2",
    ]
    return train(workshop, folder, data, *settings, *overrides, verb="sft", **flags)


@pytest.mark.parametrize(
    "overrides",
    [
        ["lora={r: 2, dropout: 0.5}"],
        ["lora=null", "model.dtype=bfloat16"],
        ["model.name={}/bidirectional", "training.activation_checkpointing=true", "training.positions_per_pass=30"],
    ],
)
def test_the_margin_is_exactly_zero_at_equal_weights(workshop, tmp_path, overrides):
    given = [text.replace("{}", str(workshop)) for text in overrides]
    before, first, second = metrics(
        vrpo(workshop, tmp_path / "run", "objective.sft_weight=0", "training.max_steps=2", *given)
    )
    assert before["eval/margin"] == first["margin"] == 0 != second["margin"]
    assert before["eval/preference_accuracy"] == first["preference_accuracy"] == 0.5
    assert first["loss"] == pytest.approx(log(2)) and first["grad_norm"] > 0


def test_an_update_is_dpos_on_the_enumerated_elbo(workshop, tmp_path):
    settings = ["estimator=exact", "lora=null", "training.extra.optim=sgd", "training.max_grad_norm=0"]
    settings += [
        f"data={{train: {pairs(tmp_path / 'two.csv', 2)}}}",
        "training.prompts_per_step=2",
        "training.max_steps=2",
    ]
    folder = vrpo(
        workshop, tmp_path / "run", *settings, "training.save_steps=1", "training.gradient_accumulation_steps=2"
    )
    reference, policy = (Plain(load_model(path)) for path in (workshop / "block_causal", folder / "checkpoint-1"))
    loss = 0
    for prompt, *replies in (
        [list(map(int, text)) for text in row] for row in (("0000", "555", "00"), ("0037", "665", "11"))
    ):
        new, old = ([each.elbo(prompt, [*y, STOP], canvas=4) for y in replies] for each in (policy, reference))
        margin = 0.2 * (new[0] - old[0].detach() - new[1] + old[1].detach())
        loss += (-margin.sigmoid().log() - 0.05 * new[0] / 4) / 2
    loss.backward()
    assert metrics(folder)[-1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for name, before in policy.backbone.named_parameters():
        torch.testing.assert_close(weights(folder / "final")[name], before - 0.01 * before.grad, atol=1e-6, rtol=0)


def test_a_reply_of_several_turns_is_the_sum_of_the_models_own(tmp_path):
    model = load_model(write_checkpoint("sdar", tmp_path / "model"))
    chosen, rejected = said("Sky?", "Hm.", "Well?", "Blue."), said("Sky?", "Red")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"chosen": chosen, "rejected": rejected}))
    (tmp_path / "recipe.yaml").write_text(
        "{model: model, data: {train: rows.jsonl}, estimator: exact, "
        "sampling: {max_new_tokens: 16}, training: {max_steps: 1, prompts_per_step: 1}}"
    )
    prompts, replies = [chosen[:1], chosen[:3]], [f"{text}<|im_end|>" for text in ("Hm.", "Blue.")]
    elbo = estimate_log_likelihood(model, prompts, replies, "exact", max_new_tokens=16).sum().item()
    (line,) = metrics(train(tmp_path, tmp_path / "run", "objective={name: vrpo, sft_weight: 1}", verb="sft"))
    assert line["loss"] == pytest.approx(log(2) - elbo / 10, abs=1e-4)


def test_it_raises_held_out_accuracy_and_resumes_bit_for_bit(workshop, tmp_path):
    lines = metrics(vrpo(workshop, tmp_path / "unbroken", "training.max_steps=12"))
    assert lines[-1]["eval/preference_accuracy"] > 0.9
    assert lines[-1]["eval/likelihood_accuracy"] > lines[0]["eval/likelihood_accuracy"] + 0.15
    vrpo(workshop, tmp_path / "resumed", "training.max_steps=12")
    for late in ("checkpoint-8", "checkpoint-10", "checkpoint-12", "final"):
        (tmp_path / "resumed" / late).rename(tmp_path / late)
    assert_same_run(vrpo(workshop, tmp_path / "resumed", "training.max_steps=12", resume=True), tmp_path / "unbroken")


def test_a_pair_with_a_long_reply_is_dropped_and_counted(workshop, tmp_path):
    with pytest.raises(UserError, match=r"Every pair is longer than sampling\.max_new_tokens"):
        vrpo(workshop, tmp_path / "run", "sampling.max_new_tokens=2")


def said(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def read(tmp_path, *rows):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = load_rows(DataConfig(task="preference", train=str(tmp_path / "rows.jsonl")), "train")
    return [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in found]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"prompt": said("Sky?"), "chosen": said("", "Blue.")[1:], "rejected": said("", "Green.")[1:]},
        {"chosen": said("Sky?", "Blue.", "Sea?", "Blue."), "rejected": said("Sky?", "Blue.", "Sea?", "Red.")},
        {"prompt": "Sky?", "chosen": said("Sky?", "Blue."), "rejected": said("Sky?", "Green."), "score_chosen": 8},
    ],
    ids=["standard", "implicit", "conversational", "implicit chat", "ultrafeedback"],
)
def test_each_layout_reads_as_in_trl(tmp_path, row):
    expected = row | maybe_extract_prompt(dict(row))
    replies = {
        key: text if isinstance(text := expected[key], str) else text[0]["content"] for key in ("chosen", "rejected")
    }
    assert read(tmp_path, row) == [{"prompt": expected["prompt"], **replies}]


def test_a_reply_keeps_its_reasoning_and_the_prompt_never_ends_in_one(tmp_path):
    question, reply = said("Sky?", "Blue.")
    chosen, rejected = ([reply, reply | {"reasoning_content": text}] for text in ("Look.", "Guess."))
    assert read(tmp_path, {"chosen": [question, *chosen], "rejected": [question, *rejected]}) == [
        {"prompt": [question], "chosen": chosen, "rejected": rejected}
    ]


def test_an_implicit_prompt_ends_between_words_and_useless_pairs_are_dropped(tmp_path, caplog):
    rows = [{"chosen": "It is blue", "rejected": text} for text in ("It is black", "It is blue", "It is")]
    assert read(tmp_path, *rows) == [
        {"prompt": "It is", "chosen": " blue", "rejected": text} for text in (" black", "")
    ]
    assert "1 of 3 rows" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "no column 'rejected'"),
        ({"chosen": "yes", "rejected": "no"}, "no `prompt`"),
        ({"prompt": "a", "chosen": "b", "rejected": said("a", "c")}, "one way"),
        ({"chosen": said("a", "b"), "rejected": said("c", "d")}, "the same chat"),
    ],
)
def test_a_row_that_is_no_pair_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        read(tmp_path, row)
