"""The `reward_model` reward, against each classifier's own forward pass on one text."""

import json
import shutil

import pytest
import torch
import yaml
from tokenizers.processors import TemplateProcessing
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2ForSequenceClassification,
    LlamaConfig,
    LlamaForSequenceClassification,
)

from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer
from rl_dlm.errors import RewardError, UserError
from rl_dlm.models.tiny import tiny_tokenizer
from rl_dlm.recipe.load import load_recipe
from rl_dlm.rewards.grader import Grader
from runs import digits, lines, metrics, train

PROMPTS, TEXTS = ["3", "1415", "92", "6", "3"], ["58979323846", "2", "", "6433", "58979323846"]
ROWS = [{"prompt": prompt} for prompt in PROMPTS]
TEMPLATE = "{% for m in messages %}{{ '7' if m.role == 'user' else '8' }}{{ m.content }}9{% endfor %}"
SIZES = {
    "vocab_size": 13,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    """Decoders with rotary and with learned positions, whose tokenizers pad on the left, and a two-label encoder."""
    folder, made = tmp_path_factory.mktemp("classifiers"), {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        labels = {"id2label": {0: "bad", 1: "good"}, "max_position_embeddings": 16}
        models = {
            "llama": LlamaForSequenceClassification(LlamaConfig(**SIZES, intermediate_size=16, num_labels=1)),
            "gpt2": GPT2ForSequenceClassification(GPT2Config(**SIZES, num_labels=1, bos_token_id=10, eos_token_id=10)),
            "bert": BertForSequenceClassification(BertConfig(**SIZES, intermediate_size=16, **labels)),
        }
    for name, model in models.items():
        tokenizer = tiny_tokenizer()
        tokenizer.padding_side, tokenizer.chat_template = "left", TEMPLATE if name == "llama" else None
        if name == "bert":
            tokenizer.cls_token = tokenizer.mask_token
            marks = [("[", tokenizer.cls_token_id), ("]", tokenizer.eos_token_id)]
            tokenizer.backend_tokenizer.post_processor = TemplateProcessing("[ $A ]", special_tokens=marks)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        made[name] = model.eval(), folder / name
    return made


def logit(model, ids, label=0):
    return pytest.approx(model(torch.tensor([list(map(int, ids))])).logits[0, label].item(), abs=1e-5)


def rewards(folder, rows=ROWS, texts=TEXTS, **options):
    with Grader([{"name": "reward_model", "options": {"model": folder, **options}}]) as grader:
        grader.check(rows)
        return grader.grade(rows, texts).total


@pytest.mark.parametrize("batch_size", [1, 3, 16])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_a_reward_model_pays_its_own_logit_padded_or_not(classifiers, name, batch_size):
    model, folder = classifiers[name]
    paid = rewards(folder, batch_size=batch_size, **{"llama": {"chat": False}, "bert": {"label": 0}}.get(name, {}))
    texts = [prompt + text for prompt, text in zip(PROMPTS, TEXTS, strict=True)]
    assert paid == [logit(model, [11, *text, 10] if name == "bert" else text) for text in texts]
    assert paid[0] == paid[4]
    assert len(set(paid)) == 4


def test_chats_go_through_the_reward_models_own_template(classifiers):
    model, folder = classifiers["llama"]
    user = {"role": "user", "content": "31"}
    rows = [{"prompt": [user]}, {"prompt": [user, {"role": "assistant", "content": "4"}]}, {"prompt": "31"}]
    assert rewards(folder, rows, ["5"] * 3, chat=False) == [logit(model, ids) for ids in ("7319859", "73198459", "315")]
    with pytest.raises(RewardError, match=r"has a chat template.*chat=true.*chat=false"):
        rewards(folder, rows, ["5"] * 3)
    assert rewards(folder, rows[2:], ["5"], chat=True) == [logit(model, "7319859")]
    assert rewards(folder, rows[:1], ["56"], include_prompt=False) == [logit(model, "56")]
    with pytest.raises(RewardError, match="no chat template"):
        rewards(classifiers["gpt2"][1], rows, ["5"] * 3)


def test_an_ordinary_classifier_takes_a_label_and_its_special_tokens(classifiers):
    model, folder = classifiers["bert"]
    options = {"label": "good"}
    assert rewards(folder, ROWS[:1], ["14"], **options) == [logit(model, [11, 3, 1, 4, 10], label=1)]
    assert rewards(folder, ROWS[:1], ["14"], add_special_tokens=False, **options) == [logit(model, "314", label=1)]
    with pytest.raises(RewardError, match=r"2 logits, \['bad', 'good'\].*`label`"):
        rewards(folder)

    long = "0123456789" * 2
    with pytest.raises(RewardError, match="23 tokens, and the model takes 16"):
        rewards(folder, ROWS[:1], [long], **options)
    assert rewards(folder, ROWS[:1], [long], truncate=True, **options) == [logit(model, [11, *long[-14:], 10], 1)]
    with pytest.raises(RewardError, match=r"no label 'god'\. Did you mean 'good'"):
        rewards(folder, label="god")


def test_a_model_whose_score_would_be_random_is_refused(classifiers, workshop, tmp_path):
    with pytest.raises(RewardError, match="LlamaForCausalLM, so its score would come from a random head"):
        rewards(workshop / "block_causal")
    model, folder = classifiers["llama"]
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "score" not in k})
    with pytest.raises(RewardError, match="Cannot load the tokenizer"):
        rewards(tmp_path)
    with pytest.raises(RewardError, match=r"lack \['score.weight'\]"):
        rewards(tmp_path, tokenizer=folder, chat=False)
    with pytest.raises(RewardError, match="Cannot load the config"):
        rewards(tmp_path / "absent")
    with pytest.raises(UserError, match="model: this key is required"):
        Grader(["reward_model"])


def test_score_and_recipes_name_a_reward_model(classifiers, cli, workshop, tmp_path):
    model, folder = classifiers["gpt2"]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "31", "completion": "41"}))
    (scored,) = cli("score", "rows.jsonl", "--reward", "reward_model", "--option", f"model={folder}", "--json")
    assert scored == {"reward": logit(model, "3141"), "correct": None}

    entries = [{"name": name, "options": {"model": "gpt2"}} for name in ("reward_model", "own:function")]
    (folder.parent / "recipe.yaml").write_text(
        yaml.safe_dump({"model": "m", "data": {"task": "sudoku"}, "rewards": entries})
    )
    assert [each.options["model"] for each in load_recipe(folder.parent / "recipe.yaml").rewards] == [
        str(folder),
        "gpt2",
    ]

    override = f"rewards=[{{name: reward_model, options: {{model: {folder}}}}}]"
    (report,) = cli("train", workshop / "recipe.yaml", override, "--dry-run", "--json")
    assert report["memory_gb"]["rewards"] == pytest.approx(2e-9 * model.num_parameters(), rel=1e-3)


def test_names_and_loaded_models_are_reward_funcs_as_in_trl(classifiers, cli, workshop, tmp_path):
    (llama, folder), (gpt2, other) = classifiers["llama"], classifiers["gpt2"]
    folder = shutil.copytree(folder, tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja"))
    sampling = {"max_new_tokens": 8, "order": "random"}
    args = DiffusionGRPOConfig("run", max_steps=1, prompts_per_step=2, sampling=sampling, reward_weights=[1, 2, 0])
    funcs = [str(folder), type(gpt2).from_pretrained(other).train(), digits]
    start = (str(workshop / "block_causal"), funcs, args, ROWS, ROWS)
    DiffusionGRPOTrainer(*start, reward_processing_classes=[None, tiny_tokenizer(), None]).train()
    for sample in lines(tmp_path / "run/samples.jsonl"):
        ids = sample["prompt"] + sample["completion"]
        assert sample["rewards"]["reward_model"] == logit(llama, ids)
        assert sample["rewards"]["reward_model_2"] == logit(gpt2, ids)
    with pytest.raises(UserError, match="1 entries for 3 rewards"):
        DiffusionGRPOTrainer(*start, reward_processing_classes=tiny_tokenizer())

    assert "another process cannot load" in cli("eval", "run/recipe.yaml", code=1)  # its weights may be in no folder
    funcs[1] = other
    DiffusionGRPOTrainer(*start).train(overwrite=True)
    (report,) = cli("eval", "run/recipe.yaml", "--json")
    assert report["reward"] == pytest.approx(metrics(tmp_path / "run")[0]["eval/reward"])


def test_a_stored_run_keeps_the_defaults_that_its_reward_model_had(classifiers, workshop, tmp_path):
    def reward(**options):
        options |= {"model": str(classifiers["bert"][1]), "truncate": True}
        return "training.max_steps=3", f"rewards={json.dumps([{'name': 'reward_model', 'options': options}])}"

    unbroken = train(workshop, tmp_path / "unbroken", *reward(label=0, add_special_tokens=False))
    run = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("final", "checkpoint-3"))
    stored = yaml.safe_load((run / "recipe.yaml").read_text())
    options = stored["rewards"][0]["options"]
    del stored["estimator"]["any_order"], options["label"], options["add_special_tokens"]
    (run / "recipe.yaml").write_text(yaml.safe_dump(stored))
    train(workshop, run, *reward(), resume=True)
    assert metrics(run)[-1]["reward"] == metrics(unbroken)[-1]["reward"]
