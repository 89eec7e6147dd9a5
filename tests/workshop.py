"""A folder with tiny models, data, rewards and a recipe."""

import json
import sys

import pytest
import yaml

REWARDS = '''
import multiprocessing, os, random, signal, time

def digits(completions, **_):
    return [sum(map(int, text)) / 10 for text in completions]

def ids(completion_ids, **_):
    return [sum(each) / 100 for each in completion_ids]

def by_token(rollouts):
    return [[token / 10 for token in each.response_ids] for each in rollouts]

def dice(completions, **_):
    return [random.random() for _ in completions]

def said(completions, **_):
    return [sum(int(c) for m in chat if m["role"] == "assistant" for c in m["content"]) / 10 for chat in completions]

def echo(messages, prompt, **_):
    """Goes on for a number of turns that depends on the row and on what the model wrote."""
    text = messages[-1]["content"]
    if os.environ.get("BROKEN_ROW") == prompt:
        raise KeyError("boom")
    return None if len(prompt) < 3 or text.startswith(("1", "2")) else [{"role": "user", "content": text[:3] + "7"}]

def faulty(completions, trainer_state, step, fault, **_):
    """Misbehaves once `step` updates are done, on the last rank, unless HEALTHY is set."""
    last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if trainer_state.global_step == step and last and "HEALTHY" not in os.environ:
        if fault == "raise":
            raise KeyError("boom")
        if fault == "huge":
            return [1e300 * index for index in range(len(completions))]
        if fault == "slow":
            os.write(2, b"asleep\\n")
            time.sleep(200)
        # As a reward's own timeout would: a local function cannot be sent to a spawned process.
        if "RANK" in os.environ:
            multiprocessing.Process(target=lambda: time.sleep(60)).start()
        os.kill(os.getpid(), getattr(signal, fault))
    return [0.0] * len(completions)
'''


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    """A folder with two tiny models, prompts of unequal length, rewards, and a recipe for them."""
    # Imported here, so that the tests of rewards and data start without torch.
    from oracles import make_model
    from rl_dlm.models.checkpoints.save import save_model

    folder = tmp_path_factory.mktemp("workshop")
    for kind in ("block_causal", "bidirectional"):
        save_model(make_model(kind), folder / kind)
    rows = [f"{'31415926535'[: 1 + i % 9]},{'2718281828'[: 2 + i % 7]}" for i in range(11)]
    (folder / "train.csv").write_text("\n".join(["prompt,completion", *rows]))
    (folder / "eval.csv").write_text("\n".join(["prompt,completion", *rows[:5]]))
    (folder / "rewards.py").write_text(REWARDS)
    recipe = {
        "model": {"name": "block_causal"},
        "lora": {"r": 2},
        "data": {"train": "train.csv", "eval": "eval.csv"},
        "rewards": ["rewards.py:digits"],
        "sampling": {"max_new_tokens": 10, "steps_per_block": 2},
        "objective": {"group_size": 3, "updates_per_batch": 2, "kl_weight": 0.1},
        "training": {"prompts_per_step": 3, "learning_rate": 0.01, "max_steps": 4, "save_steps": 1},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder


@pytest.fixture
def zero3(tmp_path):
    """DeepSpeed settings for ZeRO-3. The preset would keep all of a tiny model's tensors whole on every rank."""
    path = tmp_path / "zero3.json"
    path.write_text('{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}')
    return path


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Calls `rl-dlm` in this process. Returns its output, parsed under --json, or its errors if it must fail."""
    from rl_dlm.cli.main import main

    monkeypatch.chdir(tmp_path)

    def call(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rl-dlm", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        output, errors = capsys.readouterr()
        assert stop.value.code == code, errors
        return errors if code else list(map(json.loads, output.splitlines())) if "--json" in arguments else output

    return call
