"""The commands, called in this process."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from matplotlib.image import imread

from oracles import make_model
from rl_dlm import SamplingConfig, generate, load_model
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from runs import lines, train, weights

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_run_that_stops_at_an_accuracy_promises_no_time(workshop, tmp_path, capsys):
    train(
        workshop,
        tmp_path,
        f"rewards=[{{name: '{workshop}/rewards.py:digits', verdict: true}}]",
        "eval.stop_at_accuracy=1",
        "training.max_steps=1",
    )
    shown = capsys.readouterr().err
    assert "step 1, until held-out accuracy reaches 1 " in shown and " left " not in shown


@pytest.mark.processes
def test_the_demo_computes_on_one_thread(tmp_path):
    code = "import atexit, sys; atexit.register(lambda: print(sys.modules['torch'].get_num_threads()))\n"
    code += "from rl_dlm.cli.main import main; import rl_dlm.training.from_recipe as r\n"
    code += "r.run = lambda *_, **__: (__import__('torch'), sys.exit()); main()"
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    done = subprocess.run([sys.executable, "-c", code, "demo"], cwd=tmp_path, env=environment, capture_output=True)
    assert done.stdout.strip() == b"1", done.stderr


def test_generate_prints_the_samplers_text_and_steps(cli, workshop):
    model, config = workshop / "block_causal", SamplingConfig(max_new_tokens=6, stop_at_eos=False)
    arguments = ["generate", model, "-p", "31", "sampling={max_new_tokens: 6, stop_at_eos: false}", "--seed", 3]
    (rollout,) = generate(load_model(model), ["31"], config, seed=3)
    assert cli(*arguments, "--json")[0]["completion_ids"] == rollout.completion_ids
    *steps, text = cli(*arguments, "--show-steps").splitlines()
    assert (text, [line.count("░") for line in steps]) == (rollout.text, [1, 0, 3, 2, 1, 0])


def test_correct_reads_a_windows_file_and_shows_control_characters_as_text(cli, workshop, tmp_path):
    (tmp_path / "in.txt").write_bytes(b"\xef\xbb\xbf314159\r\n\r\n2718\r\n")
    rows = cli("correct", workshop / "bidirectional", "--file", "in.txt", "--json")
    assert rows == cli("correct", workshop / "bidirectional", "--text", "314159\n\n2718", "--json")
    assert [len(row["text"]) for row in rows] == [6, 0, 4] and rows[0]["changes"]
    assert cli("correct", workshop / "bidirectional", "--text", "1\x1b[2J", "--margin", 1) == "1\\x1b[2J\n"


def test_variance_bench_sweep_and_plot(cli, workshop, tmp_path):
    recipe = workshop / "recipe.yaml"
    rows = cli("variance", recipe, "--repeats", 3, "--fresh", 3, "--output-dir", "lab", "--json")
    assert rows == json.loads((tmp_path / "lab/variance.json").read_text())
    assert [row["estimator"] for row in rows[:2]] == ["random_block", "full_block"]
    assert all(row["total_gradient_variance"] > 0 and row["seconds"] > 0 for row in rows)
    assert "Least gradient variance" in cli("variance", recipe, "--estimator", "full_block", "--fresh", 0)

    sizes = ["--prompt-tokens", 4, "--new-tokens", 8, "--block-size", 4, "--steps-per-block", 2, "--dtype", "float32"]
    assert "plain step" in cli("bench", "--model", workshop / "block_causal", *sizes)
    assert "0.9" in cli("eval", recipe, "--sweep", "threshold=0.2,0.9", "--output-dir", "lab")
    assert "change" in cli("eval", recipe, "--trained", workshop / "bidirectional", "--output-dir", "lab")

    runs = [train(workshop, tmp_path / f"a$b_{seed}", f"training.seed={seed}") for seed in (0, 1)]
    cli("plot", *runs, "--output", "lab/runs.svg")
    assert "a$b_0 (2 seeds)" in (tmp_path / "lab/runs.svg").read_text()
    assert all(imread(tmp_path / f"lab/{name}.png").std() > 0 for name in ("variance", "sweep"))


def test_a_sweep_of_free_text_plots_perplexity(cli, workshop, tmp_path):
    judge = make_model()
    judge.backbone.set_attn_implementation("eager")
    judge.backbone.save_pretrained(tmp_path / "judge")
    judge.tokenizer.save_pretrained(tmp_path / "judge")
    measures = f"eval={{measures: [perplexity, length], perplexity_model: {tmp_path}/judge}}"
    # One token has no perplexity, so the curve has a gap.
    sweep = ["--sweep", "max_new_tokens=1,8", "--output-dir", "lab"]
    table = cli("eval", workshop / "recipe.yaml", f"model={workshop}/bidirectional", "rewards=[]", measures, *sweep)
    assert "perplexity" in table and "words" in table
    assert imread(tmp_path / "lab/sweep.png").std() > 0


def test_a_dry_run_resolves_the_recipe_and_sizes_llada(cli, workshop, shared, tmp_path, offline):
    (tmp_path / "llada").mkdir()
    (tmp_path / "llada/config.json").write_bytes(
        (shared / "checkpoints/real_configs/LLaDA-8B-Instruct.json").read_bytes()
    )
    settings = [f"model.name={workshop}/bidirectional", "data.max_prompt_tokens=200"]
    (tmp_path / "resolved.yaml").write_text(cli("train", "llada-gsm8k", *settings, "--dry-run"))
    assert load_recipe("resolved.yaml") == resolve(load_recipe("llada-gsm8k", settings), "train")
    arguments = ["train", "llada-gsm8k", "model.name=llada", "data.max_prompt_tokens=200", "--dry-run"]
    (report,) = cli(*arguments, "lora=null", "training.deepspeed=zero3", "--processes", 8, "--json")
    assert (report["memory_gb"]["weights"], report["memory_gb"]["optimizer"]) == pytest.approx(
        (8.016 * 2 / 8, 8.016 * 12 / 8), abs=0.01
    )
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "sudoku-tiny", "training.max_stps=1"], "Did you mean 'max_steps'"),
        (["train", "sudoku-tiny", "model.name=./nowhere"], "no model folder"),
        (["train", "sudoku-tiny", "model.name=tiny"], "made by `rl-dlm sft`"),
        (["train", "sudoku-tiny", "rewards=[speed]"], "paid on correct answers"),
        (["sft", "sudoku-tiny"], "objective=null"),
        (["variance", "sudoku-tiny", "sampling.temperature=0"], "nothing to explore"),
        (["train", "sudoku-tiny", "estimator.cache=dual"], "Set estimator.cache=exact"),
        (["train", "llada-gsm8k", "sampling.cache=prefix", "estimator.cache=dual"], "Set estimator.cache=prefix"),
        (["sft", "sudoku-tiny-sft", "estimator.cache=dual"], "for RL alone"),
        (["train", "tracerl-gsm8k", "estimator=full_block"], "Use estimator trajectory"),
        (["train", "tracerl-gsm8k", "estimator.options.most_uncertain=true"], "set options.steps too"),
        (["plot", "."], "no run folder"),
        (["bench", "--new-tokens", "33"], "must divide"),
    ],
)
def test_a_mistake_gets_a_message(cli, arguments, message):
    assert message in cli(*arguments, code=1)


def test_a_bundled_name_resumes_with_the_recipe_that_its_run_stored(cli, workshop, tmp_path, monkeypatch):
    def bundle(**changes):
        recipe = load_recipe(workshop / "recipe.yaml", [f"model.name={workshop}/bidirectional"]).resolved()
        (tmp_path / "bundled/mine.yaml").write_text(yaml.safe_dump(recipe | changes))

    (tmp_path / "bundled").mkdir()
    monkeypatch.setattr("rl_dlm.recipe.load.BUNDLED", tmp_path / "bundled")
    bundle()
    given = ["train", "mine", "estimator.options.views=2"]
    cli(*given, "training.output_dir=unbroken")
    cli(*given, "training.output_dir=first", "training.max_steps=1", "--resume")  # there is nothing to resume yet
    (tmp_path / "first").rename(tmp_path / "moved")
    # A later release's recipe, whose estimator takes no `views`.
    bundle(sampling={"cache": "dual"}, estimator={"name": "trajectory", "cache": "dual"})
    given += ["training.output_dir=moved", "--resume"]
    errors = cli(*given, "sampling.temperature=0.5", code=1)
    assert f"Continuing with the run's stored recipe, {tmp_path}/moved/recipe.yaml" in errors
    assert "sampling.temperature: 1.0 -> 0.5" in errors
    cli(*given, "training.max_steps=4")
    torch.testing.assert_close(*(weights(tmp_path / name / "final") for name in ("moved", "unbroken")), atol=0, rtol=0)
    # A file is the user's own, so a change to it is refused.
    assert "differs" in cli("train", "bundled/mine.yaml", "training.output_dir=moved", "--resume", code=1)


def test_the_examples_run(cli, workshop, tmp_path, capsys):
    cli("train", EXAMPLES / "own_data.yaml", f"model.name={workshop}/block_causal", "training.max_steps=2")
    sample = lines(tmp_path / "runs/own-data/samples.jsonl")[-1]
    right = sum(map(str.__eq__, sample["completion"], sample["prompt"][::-1])) / 4
    assert sample["reward"] == pytest.approx(right + 0.2 * sample["rewards"]["brevity"])
    assert yaml.safe_load((tmp_path / "runs/own-data/recipe.yaml").read_text())["data"]["holdout"] == 8

    runpy.run_path(str(EXAMPLES / "train_from_python.py"))["main"](workshop / "block_causal", tmp_path / "ones")
    before, after = (float(line.split()[1]) for line in capsys.readouterr().out.splitlines())
    assert after > before + 0.1
