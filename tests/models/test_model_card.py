"""A saved adapter opens with peft, and the code on its card runs."""

import re
import shutil

import peft
import pytest
import torch
from huggingface_hub import ModelCard

from oracles import make_model
from rl_dlm import load_model
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.models.lora import add_lora
from runs import train, trainer_for


def assert_same_weights(loaded, folder):
    merged, ours = loaded.merge_and_unload().state_dict(), load_model(folder).backbone.state_dict()
    torch.testing.assert_close(merged, ours, atol=1e-6, rtol=0)


def follow_card(folder):
    names = {"ADAPTER": str(folder), "PROMPT": "31"}
    ours, with_peft = re.findall(r"```python\n(.*?)```", ModelCard.load(folder / "README.md").text, re.DOTALL)
    exec(ours, dict(names))
    exec(with_peft, names)
    assert_same_weights(names["model"], folder)


def test_an_adapter_opens_with_pefts_loaders_as_its_card_says(workshop, tmp_path):
    first = train(workshop, tmp_path / "first", "training.max_steps=1") / "final"
    follow_card(first)
    assert_same_weights(peft.AutoPeftModelForCausalLM.from_pretrained(first), first)

    second = train(workshop, tmp_path / "second", "training.max_steps=1", f"model={first}") / "final"
    follow_card(second)
    with pytest.raises(ValueError, match="Cannot infer the auto class"):  # it would leave the first one out
        peft.AutoPeftModel.from_pretrained(second)


def test_a_runs_adapter_names_the_base_inside_it(tmp_path):
    trainer_for(tmp_path, peft_config=peft.LoraConfig(r=2)).train()
    follow_card(tmp_path / "final")


def test_a_run_that_moves_with_its_base_finds_it(workshop, tmp_path):
    base = shutil.copytree(workshop / "block_causal", tmp_path / "here/base")
    train(workshop, tmp_path / "here/run", "training.max_steps=1", f"model={base}")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert load_model(moved / "run/final").source.base.name == str(moved / "base")


def test_a_users_readme_stays(tmp_path):
    model = make_model()
    add_lora(model, peft.LoraConfig(r=2))
    (tmp_path / "README.md").write_text("Mine.")
    save_model(model, tmp_path)
    assert (tmp_path / "README.md").read_text() == "Mine."
