"""`rl-dlm lm-eval` on local tasks, offline."""

import json
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

from layouts import write_checkpoint
from oracles import MASK, STOP
from rl_dlm import SamplingConfig, estimate_log_likelihood, generate, load_model
from rl_dlm.errors import UserError
from rl_dlm.evaluation.lm_eval_model import DiffusionHarnessLM
from runs import finish, lines, start, train

CONTEXTS = ["31", "4159", "26535", "8", "979323"]
CHOICES = list("0123456789")


@pytest.fixture(autouse=True)
def _global_generators():
    """lm-eval reseeds them."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng():
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])  # noqa: NPY002


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """The arguments that run a multiple-choice task and two generation tasks."""
    # Indexing lm-eval's own thousands of tasks would take most of a test's time.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    (tmp_path / "tasks").mkdir()
    rows = [{"question": context, "gold": index} for index, context in enumerate(CONTEXTS)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "doc_to_text": "question",
        "target_delimiter": "",
    }
    writes = {"output_type": "generate_until", "doc_to_target": "x{{gold}}", "metric_list": [{"metric": "exact_match"}]}
    kinds = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": CHOICES, "doc_to_target": "gold"},
        "write": writes | {"generation_kwargs": {"until": ["7", "11"], "max_gen_toks": 8}},
        "draw": writes | {"generation_kwargs": {"until": [], "max_gen_toks": 8, "do_sample": True}, "repeats": 3},
    }
    for name, kind in kinds.items():
        (tmp_path / f"tasks/{name}.yaml").write_text(yaml.safe_dump({"task": name, **common, **kind}))
    return ["--tasks", *(tmp_path / f"tasks/{name}.yaml" for name in kinds), "--log_samples", "--seed", 5]


def responses(folder, task):
    (file,) = folder.rglob(f"samples_{task}_*.jsonl")
    return [row["resps"] for row in sorted(lines(file), key=lambda row: row["doc_id"])]


def own_log_probs(model, context):
    """From the stock class, under full attention."""
    ids = torch.tensor([[*map(int, context), MASK]])
    stock = type(model.backbone).from_pretrained(model.backbone.name_or_path)
    logits = stock(ids, attention_mask=torch.zeros(1, 1, ids.shape[1], ids.shape[1])).logits[0, -1]
    return logits.index_fill(0, torch.tensor(MASK), -torch.inf).log_softmax(0)


def test_one_token_scores_are_the_models_own_and_generation_is_generates(
    cli, workshop, tasks, tmp_path, offline, capsys
):
    folder = workshop / "bidirectional"
    table = cli("lm-eval", "--model_args", f"pretrained={folder},dtype=float32,steps_per_block=2", *tasks, "-o", "out")
    model, right = load_model(folder), 0
    for gold, (context, choices) in enumerate(zip(CONTEXTS, responses(tmp_path / "out", "pick"), strict=True)):
        expected = own_log_probs(model, context)
        assert [float(each[0][0]) for each in choices] == pytest.approx(expected[:10].tolist(), abs=1e-5)
        assert [each[0][1] for each in choices] == [str(token == expected.argmax().item()) for token in range(10)]
        right += expected[:10].argmax().item() == gold
    (results,) = (tmp_path / "out").rglob("results_*.json")
    assert json.loads(results.read_text())["results"]["pick"]["acc,none"] == right / 5
    assert "exact_match" in table

    prompts = [part for context in CONTEXTS for part in ("-p", context)]
    command = ["generate", folder, *prompts, "sampling={max_new_tokens: 8, steps_per_block: 2}", "--json"]
    greedy = [row["completion"] for row in cli(*command, "sampling.temperature=0")]
    assert responses(tmp_path / "out", "write") == [[[re.split("7|11", text)[0]]] for text in greedy]
    assert any("11" in text for text in greedy)
    drawn = [row["completion"] for row in cli(*command, "--samples", 3, "--seed", 5)]
    assert [text for (texts,) in responses(tmp_path / "out", "draw") for text in texts] == drawn


def request(kind, *arguments):
    return Instance(kind, {}, arguments, 0)


@pytest.mark.parametrize("kind", ["bidirectional", "block_causal"])
def test_longer_continuations_get_the_block_elbo(workshop, kind):
    model, pairs = load_model(workshop / kind), [("31", "415926"), ("", "53589")]
    exact = estimate_log_likelihood(model, *zip(*pairs, strict=True), estimator="exact").tolist()

    def scores(**arguments):
        harness = DiffusionHarnessLM(pretrained=str(workshop / kind), **arguments)
        return [score for score, _ in harness.loglikelihood([request("loglikelihood", *pair) for pair in pairs])]

    torch.manual_seed(0)
    assert scores() == pytest.approx(exact, abs=1e-4)
    few = np.array([(torch.manual_seed(seed), scores(mc_num=2))[1] for seed in range(20)])
    assert (np.abs(few.mean(0) - exact) < 3 * few.std(0) / 20**0.5).all() and few.std(0).min() > 1e-3

    harness = DiffusionHarnessLM(pretrained=str(workshop / kind))
    assert harness.loglikelihood_rolling([request("loglikelihood_rolling", "53589")]) == pytest.approx(
        exact[1:], abs=1e-4
    )
    config = SamplingConfig(max_new_tokens=3, temperature=0, stop_at_eos=False)
    written = next(each for each in generate(model, CONTEXTS, config) if STOP not in each.completion_ids)
    context, other = "".join(map(str, written.prompt_ids)), f"{written.text[:2]}{(int(written.text[2]) + 1) % 10}"
    asked = [request("loglikelihood", context, text) for text in (written.text, other)]
    assert [is_greedy for _, is_greedy in harness.loglikelihood(asked)] == [True, False]


def test_an_adapter_a_recipe_and_a_long_context(workshop, tmp_path):
    final = train(workshop, tmp_path / "run", "training.max_steps=1") / "final"
    asked = [request("generate_until", "3141592653589793", {"max_gen_toks": 6})]
    config = SamplingConfig(max_new_tokens=6, temperature=0, steps_per_block=2)
    (expected,) = generate(load_model(final), ["9793"], config)
    for arguments in (
        {"pretrained": str(final), "steps_per_block": 2},
        {"pretrained": str(workshop / "block_causal"), "peft": str(final), "sampling.steps_per_block": 2},
        {"pretrained": str(workshop / "recipe.yaml"), "peft": str(final)},
    ):
        assert DiffusionHarnessLM(**arguments, max_length=13).generate_until(asked) == [expected.text]
    harness = DiffusionHarnessLM(pretrained=str(final))
    with pytest.raises(UserError, match=f"add max_length={harness.max_length}"):
        harness.loglikelihood([request("loglikelihood", "3" * harness.max_length, "1")])


@pytest.mark.parametrize("prefill", [[], [{"role": "assistant", "content": "So:\n"}]])
def test_a_choice_after_the_chat_template_is_scored_alone(tmp_path, prefill):
    harness = DiffusionHarnessLM(
        pretrained=str(write_checkpoint("llada", tmp_path)), **{"chat_template_kwargs.bos_token": ""}
    )
    chat, tokenizer = [{"role": "user", "content": "A or B?"}], harness.tokenizer
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)[1:]
    prompt += tokenizer.encode("So:\n" * len(prefill))
    context = harness.apply_chat_template(chat + prefill, add_generation_prompt=not prefill)
    ((score, _),) = harness.loglikelihood([request("loglikelihood", context, "B")])
    assert score == pytest.approx(estimate_log_likelihood(harness.model, [prompt], ["B"], "exact").item(), abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps_per_blok": 2}, "Did you mean 'steps_per_block'"),
        ({"estimator": "trajectory"}, "needs sampled rollouts"),
        ({"mc_num": 0}, "mc_num"),
        ({"order": "sideways"}, "unknown order"),
        ({"max_length": 10**6}, "above the model's"),
        ({}, "repetition_penalty: unknown key"),
    ],
)
def test_what_cannot_be_honoured_is_named(workshop, arguments, message):
    with pytest.raises(UserError, match=message):
        harness = DiffusionHarnessLM(pretrained=str(workshop / "block_causal"), **arguments)
        harness.generate_until([request("generate_until", "3", {"repetition_penalty": 1.2})])


def test_lm_evals_own_complaints_have_no_traceback(cli, tasks):
    assert "lm-eval: " in cli("lm-eval", "--model_args", "pretrained=any", "--tasks", "nope", code=1)
    assert "mc_num" in cli("lm-eval", "--help")


def test_a_missing_extra_is_named_with_its_install_command(cli, monkeypatch):
    monkeypatch.setattr("rl_dlm.cli.lm_eval.find_spec", lambda _: None)
    assert "pip install '.[lm-eval]'" in cli("lm-eval", "--tasks", "mmlu", code=1)


@pytest.mark.processes
def test_two_processes_answer_as_one(cli, workshop, tasks, tmp_path, offline):
    arguments = ["lm-eval", "--model_args", f"pretrained={workshop / 'block_causal'}", *tasks]
    two = start(*arguments, "-o", tmp_path / "two", "--processes", 2, env={"HF_HUB_OFFLINE": "1"})
    cli(*arguments, "-o", "one")
    assert finish(two)[0].count("|pick") == 1
    for task in ("write", "draw"):
        assert responses(tmp_path / "two", task) == responses(tmp_path / "one", task)
