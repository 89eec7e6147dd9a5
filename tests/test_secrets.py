import json
from dataclasses import dataclass
from functools import partial

import pytest

from rl_dlm.errors import UserError
from rl_dlm.rewards.grader import Grader
from rl_dlm.secrets import hide, redacted
from runs import contents, metrics, trainer_for

JUDGE = """
import os
def judge(completions, api_key, trainer_state, **_):
    assert api_key == os.environ["EXPECTED"]
    if trainer_state.global_step == 1:
        raise OSError(f"401 for {'x' * 182}{api_key}, and for {os.environ['OTHER_API_KEY']} {'x' * 99}")
    return list(range(len(completions)))
"""


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": "FAKE"},
        {"openaiApiKey": "FAKE"},
        {"client": {"password": "FAKE"}},
        {"headers": {"Authorization": "Basic FAKE"}},
        {"keys": ["FAKE-a1b2c3"]},
        {"token": "0123456789abcdef0123456789abcdef"},
        {"token": "hf_FAKEabcdefGHIJKLmnopqrSTUVWXyzabcd"},
        {"api_keys": {"judge": "FAKE"}},
        {"api_key_2": "FAKE"},
        {"judge": "sk-FAKE-12345"},
        {"url": "https://me:FAKE@judge.invalid/v1"},
        {"url": "https://judge.invalid/v1?model=a&key=FAKE"},
    ],
)
def test_a_secret_is_stored_as_the_name_of_a_variable_that_gives_it_back(monkeypatch, options):
    def reward(completions, **given):
        return [all(given[key] == value for key, value in options.items())]

    stored = redacted({"rewards": [{"options": options}]}, variables := {})["rewards"][0]["options"]
    assert len(variables) == 1 and not any(value in json.dumps(stored) for value in variables.values())
    with pytest.raises(UserError, match="Export RL_DLM_REWARDS_0_"):
        Grader([{"name": reward, "options": stored}])
    monkeypatch.setenv(*variables.popitem())
    assert Grader([{"name": reward, "options": stored}]).grade([{}], ["a"]).total == [1]


def test_settings_that_only_sound_like_secrets_are_stored():
    options = {"stop_token": "<|im_end|>", "answer_key": "solution_2", "max_tokens": "512", "key": "final answer"}
    options |= {"metric_key": "rougeL_f1", "gold_key": "ground_truth_answer_v2", "name": "hf_llama3_8b"}
    recipe = {"options": options | {"url": "http://judge.invalid:8000/v1?model=a", "backend": "hf_transformers"}}
    assert redacted(recipe) == recipe and hide(str(recipe)) == str(recipe)


def test_no_key_reaches_a_file_or_a_message_and_a_rotated_one_resumes(workshop, tmp_path, cli, monkeypatch, caplog):
    (tmp_path / "judge.py").write_text(JUDGE)
    monkeypatch.setenv("OTHER_API_KEY", "FAKE-of-the-environment")
    monkeypatch.setenv("HF_TOKEN", "")
    command = ["train", workshop / "recipe.yaml", "rewards=[judge.py:judge]", "objective.updates_per_batch=1"]
    command += ["training.output_dir=run", "training.extra.hub_token=FAKE-hub", "training.max_steps=2", "--resume"]
    monkeypatch.setenv("EXPECTED", "FAKE-first-of-two")
    printed = cli(*command, "rewards.0.options.api_key=FAKE-first-of-two", code=1)
    assert "401 for" in printed
    monkeypatch.setenv("EXPECTED", "FAKE-second-of-two")
    printed += cli(*command, "rewards.0.options.api_key=env:EXPECTED", "training.on_reward_error=skip")
    printed += cli(*command, "rewards.0.options.api_key=FAKE-second-of-two", "--dry-run") + cli("report", "run")
    assert metrics(tmp_path / "run")[-1]["step"] == 2 and "FAKE" not in printed + caplog.text
    assert not [path for path, content in contents(tmp_path / "run").items() if b"FAKE" in content]
    assert "holds a secret" in cli("sweep", *command[1:3], "--grid", "rewards.0.options.api_key=a,b", code=1)

    stored = tmp_path / "run/recipe.yaml"  # as an earlier release wrote it
    stored.write_text(stored.read_text().replace("env:EXPECTED", "FAKE-stored"))
    cli("report", "run")
    assert "FAKE" not in (tmp_path / "run/report.html").read_text()


def test_nor_does_a_key_that_a_script_gives(tmp_path):
    def judge(completions, api_key, **_):
        return list(range(len(completions)))

    @dataclass
    class Advantage:
        api_key: str

        def __call__(self, rewards):
            return rewards - rewards.mean()

    rewards = [partial(judge, api_key="FAKE-1"), {"name": judge, "options": {"api_key": "FAKE-2"}}]
    trainer_for(tmp_path, reward=rewards, objective={"advantage": Advantage("FAKE-3")}).train()
    trainer_for(tmp_path, reward=rewards, objective={"advantage": Advantage("FAKE-4")}, max_steps=2).train(True)
    assert not [path for path, content in contents(tmp_path).items() if b"FAKE" in content]
