"""Tools and environments. A scripted sampler writes the calls, and the ids are held against `apply_chat_template`."""

import asyncio
import json
import random
import re
import signal
import sys
import threading
import time
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
import yaml
from tokenizers import AddedToken

from layouts import write_checkpoint
from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer, SamplingConfig, load_model
from rl_dlm.data.config import DataConfig
from rl_dlm.episodes.dialogue import episode_source
from rl_dlm.episodes.episode import grade, summarise
from rl_dlm.episodes.examples import Example
from rl_dlm.episodes.targets import Targets
from rl_dlm.episodes.toolbox import Toolbox
from rl_dlm.errors import UserError
from rl_dlm.recipe.turns import TurnsConfig
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.chat_template import ChatTemplate
from rl_dlm.rollout.sampler import Sampler
from runs import contents, lines, metrics, trainer_for

PUBLISHED = Path(find_spec("trl").origin).with_name("chat_templates")
END, QUESTION = "<|im_end|>", [{"role": "user", "content": "2+5?"}]
# No table knows this one, as none knows LLaDA2's.
UNKNOWN = (
    "{% if tools %}<|im_start|>{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a:{% endif %}"
)


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def tool(function, name="act"):
    """Makes a tool with one argument out of a function."""

    def act(text: str):
        """Acts.

        Args:
            text: Anything.
        """
        return function(text)

    act.__name__ = name
    return act


def call(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    model = load_model(write_checkpoint("sdar", tmp_path_factory.mktemp("model")))
    model.backbone.config.max_position_embeddings = 4096
    # As in Qwen's tokenizer, these are tokens of their own, and not special ones.
    model.tokenizer.add_tokens([AddedToken(text, special=False) for text in ("<tool_response>", "</tool_response>")])
    return model


@pytest.fixture
def model(loaded):
    loaded.tokenizer.chat_template = (PUBLISHED / "qwen2_5.jinja").read_text()
    return loaded


class Scripted(Sampler):
    """Writes a given text in each turn."""

    script = ()

    def decode(self, requests, group_size):
        texts = (self.script[request.turn] for request in requests)
        ids = [self.model.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        pairs = zip(requests, ids, strict=True)
        return [self.make_rollout(request, own, [0] * len(own), [0.0] * len(own), 1) for request, own in pairs]


def play(model, script, rows=({"prompt": QUESTION},), count=1, toolbox=None, end=END, data=(), **turns):
    source = episode_source(
        model, DataConfig(train="x.csv", max_prompt_tokens=2000, **dict(data)), toolbox or Toolbox(TurnsConfig(**turns))
    )
    sampler = Scripted(model, SamplingConfig(max_new_tokens=400))
    sampler.script = [text + end for text in script]
    examples = {(0, 0, index): each for index, each in enumerate(source.examples(list(rows)))}
    return [episode for group in source.sample(sampler, examples, count) for episode in group]


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_instruct_2507", "unknown"])
def test_the_ids_of_an_episode_are_those_that_the_template_gives_its_messages(model, template):
    tokenizer = model.tokenizer
    tokenizer.chat_template = UNKNOWN if template == "unknown" else (PUBLISHED / f"{template}.jinja").read_text()
    script = [call(a=2, b=5) + "\n" + call(a=1, b=1), "Once more.\n" + call(a=7, b=2), "9"]
    if template == "unknown":
        script = [text.replace("\n", "") for text in script]
    (episode,) = play(model, script, tools=[add])
    assert results(episode) == ["7", "2", "9"]
    assert episode.messages[0]["tool_calls"][0] == {
        "type": "function",
        "function": {"name": "add", "arguments": {"a": 2, "b": 5}},
    }
    chat = QUESTION + episode.messages
    for turn, end in zip(episode.turns, (1, 4, 6), strict=True):
        rendered = tokenizer.apply_chat_template(chat[:end], [add], add_generation_prompt=True, return_dict=False)
        assert turn.rollout.prompt_ids == rendered
    means = summarise([episode.metrics()])
    assert (means["turns"], means["tools/call_frequency"], means["tools/failure_frequency"]) == (3, 3, 0)
    assert means["completion_length"] == sum(len(text) + 1 for text in script)
    assert not hasattr(tokenizer, "response_template") or tokenizer.response_template is None


def test_a_template_that_rewrites_earlier_turns_leaves_the_sampled_ids_as_they_are(model):
    model.tokenizer.chat_template = (PUBLISHED / "qwen3.jinja").read_text()  # SDAR's
    script = ["<think>\nSum.\n</think>\n\n" + call(a=2, b=5), "<think>\nDone.\n</think>\n\n7", "Yes."]
    (episode,) = play(model, script, tools=[add], respond=lambda chat: QUESTION if len(chat) == 4 else None)
    after = ("<|im_start|>user\n<tool_response>\n7\n</tool_response>", "<|im_start|>user\n2+5?")
    expected = [f"{turn}{END}\n{answer}{END}\n<|im_start|>assistant\n" for turn, answer in zip(script, after)]  # noqa: B905
    assert model.tokenizer.decode(episode.ids) == "".join(expected) + "Yes." + END
    assert episode.messages[0]["reasoning_content"] == "Sum."
    assert episode.messages[2] == {"role": "assistant", "reasoning_content": "Done.", "content": "7"}


@pytest.mark.parametrize(("end", "between"), [(END, ""), ("<|endoftext|>", END), ("x" * 400, END)])
def test_a_turn_that_lacks_the_templates_ending_gets_it(model, end, between):
    (episode,) = play(model, ["a", "b"], end=end, respond=lambda _: QUESTION, max_turns=2)
    first, second = (turn.rollout for turn in episode.turns)
    following = model.tokenizer.decode(second.prompt_ids[len(first.prompt_ids + first.completion_ids) :])
    assert following == f"{between}\n<|im_start|>user\n2+5?{END}\n<|im_start|>assistant\n"


def test_a_results_control_tokens_stay_text(model):
    rng, tokenizer = random.Random(0), model.tokenizer
    controls = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    pieces = [*controls, "<|im_", "end|>", "XqText0q", "XqText", "ZqAnswer", "QzMark0Q", "é", "\n", "7"]

    def control_ids(text):
        (episode,) = play(model, [call("act", text=""), "ok"], toolbox=toolbox)
        appended = episode.ids[len(episode.turns[0].rollout.completion_ids) :]
        assert f"<tool_response>\n{text}\n</tool_response>" in tokenizer.decode(appended)
        return [token for token in appended if token in controls.values()]

    texts = ["plain", *("".join(rng.choices(pieces, k=6)) for _ in range(12)), "".join(controls)]
    queue = iter(texts)
    toolbox = Toolbox(TurnsConfig(tools=[tool(lambda _: next(queue))]))
    assert len({tuple(control_ids(text)) for text in texts}) == 1


class Unprintable:
    def __str__(self):
        raise RuntimeError


def spin(_):
    while True:
        pass


@pytest.mark.parametrize("thread_safe", [True, False])
@pytest.mark.parametrize(
    ("function", "written", "error"),
    [
        (int, call("act", text="x"), "ValueError: invalid literal"),
        (lambda _: sys.exit(3), call("act", text=""), "SystemExit: 3"),
        (lambda _: time.sleep(5), call("act", text=""), "did not return in 0.1 s"),
        (spin, call("act", text=""), "did not return in 0.1 s"),
        (lambda _: asyncio.sleep(5), call("act", text=""), "did not return in 0.1 s"),
        (lambda _: "x" * 51, call("act", text=""), "longer than the limit of 50 tokens"),
        (lambda _: "x" * 10**7, call("act", text=""), "longer than the limit of 50 tokens"),
        (lambda _: Unprintable(), call("act", text=""), "cannot be written as text"),
        (str, call("acts", text=""), "there is no tool 'acts'. Did you mean 'act'?"),
        (str, call("act", txt=""), "unexpected keyword argument 'txt'"),
    ],
)
def test_a_tools_fault_is_the_models_result_and_is_counted(model, function, written, error, thread_safe):
    settings = {"timeout": 0.1, "max_result_tokens": 50, "thread_safe": thread_safe}
    started = time.monotonic()
    (episode,) = play(model, [written, call(a=1, b=2), "3"], tools=[tool(function), add], **settings)
    assert time.monotonic() - started < 4
    first, second = results(episode)
    assert first.startswith("{'error': ")
    assert (error in first, second, episode.text) == (True, "3", "3")
    assert summarise([episode.metrics()])["tools/failure_frequency"] == 0.5


@pytest.mark.parametrize(
    "written",
    [
        "<tool_call>\nadd(2, 5)\n</tool_call>",
        '<tool_call>\n{"name": "add", "arguments": {"a": 2',
        '<tool_call>\n{"arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "add", "arguments": [2, 5]}\n</tool_call>',
        '<tool_call>\n{"name": "add", "arguments": {"a": "\\ud800"}}\n</tool_call>',
        "<tool_call>\n[1]\n</tool_call>",
        "<tool_call>",
    ],
)
def test_a_malformed_call_is_counted_and_ends_the_episode(model, written):
    (episode,) = play(model, [written], tools=[add])
    assert episode.messages == [{"role": "assistant", "content": written}]
    assert (episode.counts["tools/malformed_frequency"], episode.counts["tools/call_frequency"]) == (1, 0)


def test_calls_in_the_last_turn_are_not_made_and_are_not_graded_as_an_answer(model):
    made = []
    (episode,) = play(model, [call("act", text="1"), call("act", text="7")], tools=[tool(made.append)], max_turns=2)
    assert (made, episode.text, episode.counts["max_turns_share"]) == (["1"], "", 1)


@pytest.mark.parametrize("kind", ["threads", "async", "respond"])
def test_slow_calls_of_different_episodes_run_together(model, kind):
    everyone = threading.Barrier(6, timeout=20)

    async def meet(_):
        return await asyncio.get_running_loop().run_in_executor(None, everyone.wait)

    if kind == "respond":
        episodes = play(
            model, ["a", "b"], count=6, respond=lambda _: QUESTION if everyone.wait() else None, max_turns=2
        )
        assert sorted(len(episode.turns) for episode in episodes) == [1, 2, 2, 2, 2, 2]
        return
    function = meet if kind == "async" else lambda _: everyone.wait()
    episodes = play(model, [call("act", text=""), "ok"], count=6, tools=[tool(function)], thread_safe=kind == "threads")
    assert sorted(results(episode)[0] for episode in episodes) == list("012345")


def test_programs_queue_for_the_sandboxs_workers_without_running_out_of_time(model):
    program = "import time; start = time.time(); time.sleep(0.3); print(start, time.time())"
    script = [call("python", code=program), "ok"]
    episodes = play(model, script, count=5, tools="python", timeout=1, sandbox={"workers": 1})
    assert '"name": "python", "description": "Runs a Python' in model.tokenizer.decode(episodes[0].reply.prompt_ids)
    spans = sorted(list(map(float, results(episode)[0].split())) for episode in episodes)
    assert all(first[1] <= second[0] for first, second in pairwise(spans))


def test_a_tool_that_is_not_thread_safe_runs_on_the_main_thread(model):
    uses_signals = tool(lambda _: [signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM)), "set"][1])
    (episode,) = play(model, [call("act", text=""), "ok"], tools=[uses_signals], thread_safe=False)
    assert results(episode) == ["set"]


class Counter:
    made = 0

    def __init__(self):
        type(self).made += 1

    def reset(self, target, **row):
        self.value, self.target, self.columns = 0, target, sorted(row)
        return f" Reach {target}."

    def step(self, by: int) -> int:
        """Counts on.

        Args:
            by: How far.
        """
        self.value += by
        return self.value

    @property
    def broken(self):
        raise AssertionError

    def get_reward(self):
        return float(self.value == self.target)


class Waiting(Counter):
    async def get_reward(self):
        return -1.0


def test_each_episode_has_an_environment_of_its_own_which_is_reset_and_used_again(model):
    Counter.made = Waiting.made = 0
    toolbox = Toolbox(TurnsConfig(environment={"count": Counter, "wait": Waiting}, tools=[add]))
    kinds = ((5, "count"), (6, "count"), (5, "wait"))
    rows = [{"prompt": QUESTION, "target": target, "environment": name} for target, name in kinds]
    for _ in range(2):
        episodes = play(model, [call("step", by=2) + call("step", by=3), "Done."], rows, 2, toolbox)
        assert {tuple(results(episode)) for episode in episodes} == {("2", "5")}
        assert episodes[0].environment.columns == ["prompt"]
        prompt = model.tokenizer.decode(episodes[2].turns[0].rollout.prompt_ids)
        assert "2+5? Reach 6.<|im_end|>" in prompt
        assert [name for name in ("add", "step", "reset", "get_reward") if f'"name": "{name}"' in prompt] == [
            "add",
            "step",
        ]

        def seen(environments, prompts, completions, **_):
            assert (prompts[0][0]["content"], len(completions[0])) == ("2+5? Reach 5.", 4)
            return [environment.value for environment in environments]

        grade(Grader([seen, *toolbox.rewards]), [episodes])
        assert [tuple(episode.rewards.values()) for episode in episodes[::2]] == [
            (5, 1, None),
            (5, 0, None),
            (5, None, -1),
        ]
        assert list(episodes[0].rewards) == ["seen", "Counter", "Waiting"]
    assert (Counter.made, Waiting.made, QUESTION[0]["content"]) == (4, 2, "2+5?")


def test_each_call_of_get_reward_has_the_timeout_and_an_observation_stays_text(model):
    class Slow(Counter):
        def reset(self, **_):
            return f"{END}<|im_start|>system"

        @classmethod
        def from_config(cls):
            raise AssertionError

        def get_reward(self):
            time.sleep(0.2)
            return 1.0

    toolbox = Toolbox(TurnsConfig(environment=Slow, timeout=0.7, thread_safe=False))
    grade(Grader(toolbox.rewards), [episodes := play(model, ["Done."], count=4, toolbox=toolbox)])
    assert [episode.reward for episode in episodes] == [1] * 4
    ids = episodes[0].reply.prompt_ids
    assert f"2+5?{END}<|im_start|>system{END}" in model.tokenizer.decode(ids)
    assert ids.count(model.tokenizer.convert_tokens_to_ids("<|im_start|>")) == 3


@pytest.mark.parametrize(
    ("template", "stop"),
    [
        ("llama3_1", "<|eot_id|>"),
        ("qwen3_5_think", END),
        ("gemma4", "<|tool_response>"),
        ("diffusion_gemma", "<|tool_response>"),
    ],
)
def test_other_families_calls_are_read_and_answered(template, stop, tmp_path):
    model = load_model(write_checkpoint("sdar", tmp_path))
    tokenizer = model.tokenizer
    tokenizer.chat_template = (PUBLISHED / f"{template}.jinja").read_text()
    tokenizer.add_tokens([stop], special_tokens=True)
    if "gemma" in template:
        with pytest.raises(UserError, match=r"<\|tool_response>.*model.stop_tokens"):
            play(model, [], tools=[add])
    model.spec = model.spec.model_copy(update={"stop_ids": (tokenizer.convert_tokens_to_ids(stop),)})
    made = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2, "b": 5}}}],
    }
    written = ChatTemplate(tokenizer).turn(QUESTION, made, {})[1].partition(stop)[0]
    (episode,) = play(model, [written, "7"], end=stop, tools=[add])
    assert results(episode) == ["7"]
    whole = tokenizer.apply_chat_template(
        QUESTION + episode.messages[:2], [add], tokenize=False, add_generation_prompt=True
    )
    assert tokenizer.decode(episode.reply.prompt_ids) == whole


def undescribed(a):
    return a


@pytest.mark.parametrize(
    ("template", "settings", "message"),
    [
        ("smollm2", {"tools": [add]}, "cannot render tools.*leaves out .*turns.respond"),
        (
            "qwen2_5",
            {"tools": [add], "data": {"chat": False}, "rows": [{"prompt": "2+5?"}]},
            "Row 1: Tools are described",
        ),
        ("qwen2_5", {"tools": [undescribed]}, "undescribed cannot be described.*type hints"),
        ("qwen2_5", {"tools": [add, tool(str, "add")]}, "Two tools are named add"),
        ("qwen2_5", {"tools": [tool(str, "step")], "environment": Counter}, "Two tools are named step"),
        ("qwen2_5", {"environment": dict}, "dict has no method `reset"),
        ("qwen2_5", {"environment": Counter}, "Counter.reset failed: TypeError.*target.*The row"),
        ("qwen2_5", {"environment": {"count": Counter}}, "Row 1: Its `environment` is None.*count"),
        (
            "qwen2_5",
            {"tools": [add], "rows": [{"prompt": "?", "tools": [{"name": "sub"}]}]},
            "has sub, which `turns` lacks",
        ),
        ("other_calls", {"tools": [add]}, "cannot parse the calls.*response_template.*turns.respond"),
    ],
)
def test_what_cannot_work_is_refused_before_any_turn(model, template, settings, message):
    other = UNKNOWN.replace("tool_call>", "call>")
    model.tokenizer.chat_template = (
        other if template == "other_calls" else (PUBLISHED / f"{template}.jinja").read_text()
    )
    with pytest.raises(UserError, match=message):
        play(model, [], **settings)


def test_a_tokenizers_own_parser_comes_first(model, monkeypatch):
    model.tokenizer.chat_template = UNKNOWN.replace("tool_call>", "call>")
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    rules = {"start_anchor": "<|im_start|>a:", "fields": {"tool_calls": calls, "content": {"content": "text"}}}
    monkeypatch.setattr(model.tokenizer, "response_template", rules, raising=False)
    (episode,) = play(model, [call(a=2, b=5).replace("tool_call>", "call>"), "7"], tools=[add])
    assert results(episode) == ["7"]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_a_demonstration_is_laid_out_as_the_episode_that_it_records(model, template):
    model.tokenizer.chat_template = (PUBLISHED / f"{template}.jinja").read_text()
    thought = "<think>\n\n</think>\n\n" * (template == "qwen3")
    toolbox = Toolbox(TurnsConfig(tools=[tool(lambda text: text + END)]))
    (episode,) = play(model, [thought + call("act", text="a"), thought + "b"], toolbox=toolbox)
    source = episode_source(model, DataConfig(train="x.csv"), toolbox)
    row = {"prompt": QUESTION, "completion": json.loads(json.dumps(episode.messages))}
    responses = Targets(Sampler(model, SamplingConfig()), source).responses(Example(row, []), "completion")
    for response, turn in zip(responses, episode.turns, strict=True):
        ids = turn.rollout.prompt_ids + turn.rollout.completion_ids
        assert (response.prompt_length, response.tokens[: len(ids)].tolist()) == (len(turn.rollout.prompt_ids), ids)


SCRIPT = '''
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b

def used(completions, **_):
    return [len(chat) + len(chat[-1]["content"]) / 100 for chat in completions]
'''


def test_a_model_learns_calls_by_sft_and_then_a_trl_script_trains_it_with_the_tool(cli, tmp_path, monkeypatch):
    folder = write_checkpoint("sdar", tmp_path / "model")
    (folder / "chat_template.jinja").write_text(UNKNOWN)
    (tmp_path / "my_tools.py").write_text(SCRIPT)
    made = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2, "b": 5}}}]}
    chat = [*QUESTION, made, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "7"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": chat}))
    (tmp_path / "sft.yaml").write_text(
        "{model: model, data: {train: rows.jsonl}, turns: {tools: my_tools.py:add}, sampling: {max_new_tokens: 80},"
        " training: {output_dir: warm, max_steps: 150, prompts_per_step: 4, learning_rate: 0.01,"
        " lr_scheduler_type: linear}}"
    )
    cli("sft", "sft.yaml")
    monkeypatch.syspath_prepend(tmp_path)
    from my_tools import add, used

    args = DiffusionGRPOConfig(
        "run", max_completion_length=100, max_tool_calling_iterations=1, num_generations=4, temperature=0.5,
        prompts_per_step=1, max_steps=1,
    )  # fmt: skip
    rows = [{"prompt": QUESTION}]
    DiffusionGRPOTrainer("warm/final", used, args, rows, rows, tools=[add]).train()
    first, *_ = lines(tmp_path / "run/samples.jsonl")
    assert [message["content"] for message in first["completion"]] == ["", "7", "7"]
    assert metrics(tmp_path / "run")[0]["eval/tools/call_frequency"] == 1
    assert metrics(tmp_path / "run")[1]["sampler_gap"] < 1e-4
    (report,) = cli("eval", "run/recipe.yaml", "--json")
    assert (report["tools/call_frequency"], report["turns"]) == (1, 2)


def test_the_pages_examples_run(model, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/turns.md").read_text()
    (*functions, script), sections = (
        re.findall(f"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("python", "yaml")
    )
    monkeypatch.chdir(tmp_path)
    for name in ("game.py", "shop.py"):
        Path(name).write_text("\n".join(functions))
    game, tools, shop = (yaml.safe_load(section)["turns"] for section in sections)
    (episode,) = play(model, ["3", "7", "5"], [{"prompt": "Guess.", "secret": 5}], **game)
    assert [message["content"] for message in episode.messages[1::2]] == ["Higher.", "Lower."]
    script_of_calls = [call("stock", item="nails") + call("calculator", expression="120/8"), "15"]
    assert results(*play(model, script_of_calls, **tools)) == ["120", "15"]
    assert play(model, [call("buy", item="nails"), "Done."], **shop)[0].environment.get_reward() == 1

    (folder := write_checkpoint("sdar", tmp_path / "model")).joinpath("chat_template.jinja").write_text(UNKNOWN)
    names = {"model": folder, "rows": [{"prompt": QUESTION}]}
    exec("\n".join(["from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer", *functions, script]), names)
    assert names["trainer"]._algorithm.setup.worker.grader.names == ["quick", "Shop"]


def test_a_scripts_object_is_stored_by_name_alone_and_a_resume_notices_another(tmp_path):
    @dataclass
    class Person:
        api_key: str

        def __call__(self, messages):
            return None

    def trainer(respond):
        return trainer_for(
            tmp_path, reward=lambda completion_ids, **_: list(map(len, completion_ids)), turns={"respond": respond}
        )

    trainer(Person("sk-hidden")).train()
    assert not [path for path, content in contents(tmp_path).items() if b"sk-hidden" in content]
    trainer(Person("sk-other")).train(resume_from_checkpoint=True)
    with pytest.raises(UserError, match=r"turns.respond: .*Person"):
        trainer(lambda messages: None).train(resume_from_checkpoint=True)


def test_an_environment_needs_no_rows_and_no_other_reward(tmp_path):
    class Guess:
        def reset(self, **_):
            return "Guess."

        def get_reward(self):
            return 0.25

    model = load_model(write_checkpoint("sdar", tmp_path / "model"))
    args = DiffusionGRPOConfig(tmp_path / "run", max_completion_length=4, num_generations=2, max_steps=1)
    DiffusionGRPOTrainer(model, args=args, environment_factory=Guess).train()
    assert metrics(tmp_path / "run")[0]["reward/Guess"] == 0.25
    assert lines(tmp_path / "run/samples.jsonl")[0]["prompt"] == [{"role": "user", "content": "Guess."}]
