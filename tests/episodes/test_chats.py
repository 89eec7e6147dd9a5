"""Chats from a file to ids, held against the tokenizer's own `apply_chat_template`."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import datasets
import numpy as np
import pytest
import yaml
from pyarrow import Table, parquet

from layouts import write_checkpoint
from rl_dlm import SamplingConfig, load_model
from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.episodes.episode import Episode, Turn
from rl_dlm.episodes.examples import encode_rows
from rl_dlm.episodes.records import sample_record
from rl_dlm.episodes.sampling import EpisodeSource
from rl_dlm.episodes.targets import Targets
from rl_dlm.errors import UserError
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.sampler import Sampler, make_sampler
from rl_dlm.trl.inputs import rows_of
from runs import metrics, train

TURNS = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
PUBLISHED = Path(find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {
    "switch": TURNS.replace("OPENING", "{% if enable_thinking is false %}<think></think>{% endif %}"),
    "opens_think": TURNS.replace("OPENING", "<think>"),
    "question_only": "Q: {{ messages[0].content }} A:",
    # As LLaDA's does, this one trims each text, and always ends with a header.
    "trims": "{% for m in messages if m.role != 'developer' %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}"
    "<|im_end|>{% endfor %}<|im_start|>assistant{{ '\n' }}",
    **{name: (PUBLISHED / f"{name}.jinja").read_text() for name in ("qwen3", "qwen2_5", "deepseek_r1_distill")},
}
END, PAD = "<|im_end|>", "<|endoftext|>"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name="add", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, argument):
    return {"type": "function", "function": {"name": name, "parameters": {argument: "int"}}}


USER, ASKED = said("user", "2+5?"), "<|im_start|>user\n2+5?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(write_checkpoint("sdar", tmp_path_factory.mktemp("model")))


@pytest.fixture
def lay_out(model, tmp_path, monkeypatch):
    """Gives, for each row of a file, its prompt's ids and each trained turn's prompt and response."""

    def lay_out(template, rows, suffix="jsonl", /, **keys):
        model.tokenizer.chat_template = TEMPLATES[template]
        if suffix == "parquet":
            parquet.write_table(Table.from_pylist(rows), tmp_path / "rows.parquet")
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config = DataConfig(train=str(tmp_path / f"rows.{suffix}"), **{"max_prompt_tokens": 5000} | keys)
        targets = Targets(make_sampler(model, SamplingConfig(max_new_tokens=512)), EpisodeSource(model, config))
        return [
            (
                example.prompt_ids,
                [np.split(r.tokens, [r.prompt_length]) for r in targets.responses(example, "completion")],
            )
            for example in encode_rows(load_rows(config, "train"), model.tokenizer, config)
        ]

    monkeypatch.setattr(model.backbone.config, "max_position_embeddings", 8192)
    return lay_out


@pytest.fixture
def texts(model, lay_out):
    """Gives a row's prompt if it has no completion, and else its turns, with `|` before each reply."""

    def texts(template, row, /, **keys):
        ((prompt, turns),), decode = lay_out(template, [row], **keys), model.tokenizer.decode
        return [f"{decode(before)}|{decode(reply).replace(PAD, '')}" for before, reply in turns] or decode(prompt)

    return texts


def random_row(rng, reasons, calls):
    def text():
        return "x" + "".join(rng.choices(["a", " b", "\n", "é漢", '"', "{{", "<i>", "\\", "7 "], k=rng.randrange(4)))

    def replies():
        messages = []
        for _ in range(rng.randrange(3) * calls):
            made = [call(f"f{text()}", **{rng.choice("pqr"): rng.randrange(9)}) for _ in range(rng.randint(1, 2))]
            messages += [said("assistant", rng.choice([None, text()]), tool_calls=made), said("tool", text())]
        messages.append(said("assistant", text()))
        thinks = (m["role"] == "assistant" and reasons and rng.random() < 0.5 for m in messages)
        return [m | {"reasoning_content": text()} if flag else m for m, flag in zip(messages, thinks, strict=True)]

    prompt = [said("system", text())] * rng.randrange(2) + [said("user", text())]
    for _ in range(rng.randrange(2)):
        prompt += [*replies(), said("user", text())]
    completion = replies() + [said("user", text()), *replies()] * rng.randrange(2)
    tools = [tool(f"t{index}", rng.choice("pqr")) for index in range(rng.randrange(3) * calls)]
    return {"prompt": prompt, "completion": completion, "tools": tools}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("template", "reasons", "calls"), [("switch", 1, 1), ("qwen3", 1, 1), ("qwen2_5", 0, 1), ("trims", 0, 0)]
)
def test_any_chat_gives_the_templates_own_ids(model, lay_out, template, reasons, calls, suffix):
    rng, tokenizer = random.Random(f"{template} {suffix}"), model.tokenizer
    rows, (end, pad) = [random_row(rng, reasons, calls) for _ in range(12)], tokenizer.convert_tokens_to_ids([END, PAD])
    for row, (prompt, turns) in zip(rows, lay_out(template, rows, suffix), strict=True):

        def ids(chat, tools=row["tools"] or None, **flags):
            return tokenizer.apply_chat_template(chat, tools=tools, return_dict=False, **flags)

        chat = row["prompt"] + row["completion"]
        trained = [at for at in range(len(row["prompt"]), len(chat)) if chat[at]["role"] == "assistant"]
        assert prompt == ids(row["prompt"], add_generation_prompt=True)
        for at, (before, reply) in zip(trained, turns, strict=True):
            whole = ids(chat[: at + 1])
            expected = whole[len(before) : whole.index(end, len(before)) + 1]
            assert before.tolist() == ids(chat[:at], add_generation_prompt=True) == whole[: len(before)]
            assert reply.tolist() == expected + [pad] * (-(len(before) + len(expected)) % model.spec.block_size)


@pytest.mark.parametrize(
    ("template", "reply", "keys", "expected"),
    [
        ("opens_think", "<think>Count.</think>7", {}, "<think>|Count.</think>7"),
        ("opens_think", "Count.</think>7", {}, "<think>|Count.</think>7"),
        ("opens_think", "7", {}, "|7"),
        ("opens_think", "<answer>7</answer>", {}, "|<answer>7</answer>"),
        ("switch", "7", {"chat_template_kwargs": {"enable_thinking": False}}, "<think></think>|7"),
        ("switch", f"7{END}", {}, "|7"),
        ("qwen3", "7", {}, "|<think>\n\n</think>\n\n7"),
        ("qwen3", "7", {"chat_template_kwargs": {"enable_thinking": False}}, "<think>\n\n</think>\n\n|7"),
    ],
)
def test_a_target_opens_its_reasoning_once_and_ends_once(texts, template, reply, keys, expected):
    for row in ({"messages": [USER, said("assistant", reply)]}, {"prompt": "2+5?", "completion": reply}):
        assert texts(template, row, **keys) == [ASKED + expected + END]


@pytest.mark.parametrize(
    ("template", "text"), [("qwen3", "So"), ("trims", "So:\n"), ("opens_think", "<think>\n"), ("switch", "<think>")]
)
def test_a_prefill_is_the_generation_prompt_and_its_text(texts, template, text):
    row = {"prompt": [USER, said("assistant", text)]}
    assert texts(template, row, prefill=True).replace(f"{END}<", f"{END}\n<") == ASKED + text
    assert texts(template, row | {"completion": "7"}, prefill=True)[0].endswith(f"assistant\n{text}|7{END}")


def test_a_text_follows_a_template_that_has_no_place_for_replies(texts):
    assert texts("question_only", {"prompt": "A: 2+5?", "completion": " 7"}) == [f"Q: A: 2+5? A:| 7{END}"]


def test_a_rows_variables_go_over_the_recipes_also_as_json_text(texts):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    for value, ending in ((None, "<think></think>"), (True, "")):
        row = {"prompt": "2+5?", "chat_template_kwargs": json.dumps({"enable_thinking": value})}
        assert texts("switch", row, **off) == ASKED + ending
    assert texts("switch", {"prompt": [USER], **off}) == ASKED + "<think></think>"


def test_every_layout_of_a_tool_call_is_rendered_alike(texts):
    tools, function = [tool("add", "a")], {"name": "add", "arguments": {"a": 2, "b": None}}
    result, answer = said("tool", '{"sum": 7}'), said("assistant", "7")
    system, calls = said("system", "Be brief."), [{"type": "function", "function": function}]
    as_text = [{"type": "function", "function": function | {"arguments": json.dumps(function["arguments"])}}]
    chats = [
        [system, USER, said("assistant", None, tool_calls=calls), result | {"content": {"sum": 7}}, answer],
        [system, USER, {"role": "assistant", "tool_calls": json.dumps(as_text)}, result, answer],
        [system, USER, said("assistant", "", function_call=as_text[0]["function"], tool_calls=None), result, answer],
    ]
    turns = [
        ("human", "2+5?"),
        ("function_call", json.dumps(function)),
        ("observation", result["content"]),
        ("gpt", "7"),
    ]
    rows = [{"messages": chat, "tools": tools} for chat in chats] + [
        {
            "conversations": [{"from": a, "value": b} for a, b in turns],
            "system": "Be brief.",
            "tools": json.dumps(tools),
        },
        {"prompt": chats[0][:4], "completion": chats[0], "tools": list(map(json.dumps, tools))},
    ]
    (found,) = {texts("switch", row)[0] for row in rows}
    assert all(json.dumps(part) in found for part in (tools, function, {"sum": 7})) and "Be brief." in found


def test_rows_from_python_lose_the_nulls_of_arrow_and_may_hold_arrays(model):
    model.tokenizer.chat_template, config = TEMPLATES["switch"], DataConfig(train="unused.csv")
    rows = [
        {
            "prompt": [USER, said("assistant", None, tool_calls=[call(**{key: 1})]), said("tool", "7")],
            "tools": [tool("f", key)],
        }
        for key in "ab"
    ]
    expected = [
        model.tokenizer.apply_chat_template(row["prompt"], row["tools"], add_generation_prompt=True, return_dict=False)
        for row in rows
    ]
    arrays = [{name: np.array(cell) for name, cell in row.items()} for row in rows]
    for given in (rows, arrays, datasets.Dataset(Table.from_pylist(rows)), Table.from_pylist(rows).to_pylist()):
        assert [ids for _, ids, _ in encode_rows(rows_of("rows", given), model.tokenizer, config)] == expected
    with pytest.raises(UserError, match="`messages` has a message that `prompt` lacks"):
        rows_of("rows", [{"prompt": "2+5?", "messages": [said("system", "Box it."), USER]}])


def test_a_setting_settles_each_clash(texts):
    both = {"prompt": "2+5?", "messages": [said("system", "Box it."), USER, said("assistant", "7")]}
    assert texts("switch", both, columns={"prompt": "prompt"}) == ASKED
    assert texts("switch", both, columns={"prompt": "messages"}) == [
        f"<|im_start|>system\nBox it.{END}\n{ASKED}|7{END}"
    ]
    assert texts("switch", both | {"messages": both["messages"][1:]}) == ASKED
    assert texts("switch", {"prompt": [USER, said("assistant", "7")]}, prefill=False) == [f"{ASKED}|7{END}"]
    assert (
        texts("switch", {"prompt": ASKED + "So"})
        == texts("switch", {"prompt": ASKED + "So"}, chat=False)
        == ASKED + "So"
    )
    assert texts("opens_think", {"prompt": "2+5?"}, template=ASKED.replace("2+5?", "{prompt}")) == ASKED
    listed = {"prompt": [said("system", "add: Sums."), USER], "tools": [{"name": "add", "description": "Sums."}]}
    assert "add: Sums." in texts("trims", listed)


@pytest.mark.parametrize(
    ("template", "row", "keys", "message"),
    [
        ("trims", {"prompt": [said("developer", "2"), USER]}, {}, "Row 1: .*leaves out the text of .*'developer'"),
        ("trims", {"prompt": "?", "tools": [tool("add", "a")]}, {"system": "You add."}, "leaves out `tools`"),
        ("trims", {"messages": [USER, said("assistant", "So.", tool_calls=[call()])]}, {}, "leaves out `tool_calls`"),
        (
            "qwen2_5",
            {"messages": [USER, said("assistant", "7", reasoning="7")]},
            {},
            "leaves out a reply's `reasoning`",
        ),
        ("deepseek_r1_distill", {"prompt": "2+5?", "completion": "<think>Hm.</think>7"}, {}, r"leaves 'Hm\.' out"),
        (
            "qwen3",
            {"messages": [USER, said("assistant", "7", reasoning_content="Hm.")]},
            {"chat_template_kwargs": {"enable_thinking": False}},
            "Set chat_template_kwargs to suit the reply",
        ),
        ("switch", {"prompt": "2+5?", "completion": f"7{END}8"}, {}, "goes on after the stop token"),
        ("switch", {"prompt": "2+5?", "completion": [said("user", "8?"), said("assistant", "7")]}, {}, "begins with"),
        (
            "switch",
            {"prompt": "?", "completion": [said("assistant", "", reasoning="Hm")]},
            {"chat": False},
            "only a chat",
        ),
        ("switch", {"prompt": [USER, said("assistant", "", tool_calls=[call()])]}, {"prefill": True}, "A prefill is"),
        ("switch", {"prompt": [USER, said("assistant", "So")]}, {}, "line 1: .*data.prefill=true"),
        ("switch", {"messages": [USER, said("assistant", "7")], "completion": "8"}, {}, "data.prefill=false"),
        ("switch", {"prompt": "2+5?", "messages": [said("system", "Box."), USER]}, {}, "columns.prompt=messages"),
        ("switch", {"messages": [said("system", "a"), USER], "system": "b"}, {}, "the column `system`"),
        ("switch", {"prompt": [said("user", ASKED + "<think>")]}, {}, "holds the chat template already"),
        ("switch", {"prompt": ASKED}, {"system": "Be brief."}, "holds the chat template already"),
        ("switch", {"prompt": ASKED}, {"chat": True}, "data.chat=false"),
        ("switch", {"prompt": f"<|im_start|>user\n2+5?{END}"}, {}, "or a part of it"),
        ("switch", {"prompt": ASKED}, {"template": "{prompt} Box it."}, "would land in the model's turn"),
        (
            "switch",
            {"prompt": "?", "completion": [said("assistant", "a"), said("tool", "b" * 50), said("assistant", "c")]},
            {"max_prompt_tokens": 50, "overlong": "refuse"},
            "A later turn's prompt has .* Raise data.max_prompt_tokens",
        ),
        ("switch", {"prompt": "2+5?", "tools": "[{broken"}, {}, "`tools` must hold JSON objects"),
        ("switch", {"prompt": "2+5?"}, {"chat_template_kwargs": {"thinkng": False}}, "reads no 'thinkng'"),
        (
            "switch",
            {"prompt": "?"},
            {"chat": False, "chat_template_kwargs": {"enable_thinking": False}},
            "No prompt goes",
        ),
    ],
)
def test_what_would_be_lost_or_is_ambiguous_is_refused_in_one_line(texts, template, row, keys, message):
    with pytest.raises(UserError, match=message) as refusal:
        texts(template, row, **keys)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("stop_at_eos", [True, False])
def test_rewards_and_logs_see_special_tokens_but_those_that_stop_or_pad(model, stop_at_eos):
    sampler = make_sampler(model, SamplingConfig(max_new_tokens=16, stop_at_eos=stop_at_eos))
    ids = model.tokenizer.encode(f"<|im_start|>7{END}{PAD}8")
    (request,) = sampler.requests([[1]], [(0, 0, 0)], 1)
    rollout = sampler.make_rollout(request, ids, list(range(5)), [0.0] * 5, 5)
    assert rollout.text == "<|im_start|>7" + "8" * (not stop_at_eos)
    logged = sample_record(Episode({"prompt": ""}, (0, 0, 0), [Turn(rollout)]), "train", model.tokenizer)
    assert logged["denoising"]["tokens"] == ["<|im_start|>", "7", "", "", "8"][: 2 if stop_at_eos else 5]


def test_graders_too_hide_only_stop_pad_and_mask_tokens():
    answers = ["<|box|>7", "<s>7</s>", "7", "7", "7"]
    texts = ["<|box|>7", "<s>7</s>", "7<|eot_id|><|endoftext|><|mdm_mask|>", "7</s>", "<|box|>7"]
    assert Grader(["match"]).grade([{"answer": each} for each in answers], texts).correct == [True] * 4 + [False]


def test_generate_gives_the_template_the_recipes_variables(model, cli, tmp_path, monkeypatch):
    model.tokenizer.chat_template, given = TEMPLATES["switch"], []
    monkeypatch.setattr("rl_dlm.models.checkpoints.load.load_model", lambda **_: model)
    request = Sampler.request
    monkeypatch.setattr(Sampler, "request", lambda self, ids, *rest: given.append(ids) or request(self, ids, *rest))
    cli(
        "generate",
        tmp_path,
        "-p",
        "2+5?",
        "sampling.max_new_tokens=4",
        "data.chat_template_kwargs.enable_thinking=false",
    )
    assert model.tokenizer.batch_decode(given) == [ASKED + "<think></think>"]


def test_a_stored_run_keeps_taking_replies_off(tmp_path):
    write_checkpoint("sdar", tmp_path / "model")
    rows = [{"prompt": [USER, said("assistant", text)]} for text in "78"]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "recipe.yaml").write_text(
        "{model: model, data: {train: rows.jsonl}, sampling: {max_new_tokens: 8}, training: {max_steps: 1}}"
    )
    folder = train(tmp_path, tmp_path / "run", "data.prefill=false", verb="sft")
    stored = yaml.safe_load((folder / "recipe.yaml").read_text())
    del stored["estimator"]["any_order"]  # as format 2 had it
    (folder / "recipe.yaml").write_text(yaml.safe_dump(stored | {"data": stored["data"] | {"prefill": None}}))
    assert len(metrics(train(tmp_path, folder, "training.max_steps=2", verb="sft", resume=True))) == 2
