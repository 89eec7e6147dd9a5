"""Users' functions, mixed tasks, and the settings of both."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rl_dlm.errors import RewardError, UserError
from rl_dlm.rewards.grader import Grader

ROWS = [{"prompt": f"question {number}", "level": number} for number in range(3)]
TEXTS = ["a", "bad", "ccccc"]


@pytest.fixture
def plugin(tmp_path):
    def write(source, **config):
        (tmp_path / "rewards.py").write_text(f"import asyncio, re, sys, time\n{source}")
        return {"name": f"{tmp_path}/rewards.py:mine", **config}

    return write


def length(completions, **kwargs):
    return np.array([len(text) for text in completions], dtype=np.float32)


def test_a_function_is_called_as_trl_calls_it():
    def spy(log_metric, log_extra, **kwargs):
        seen.update(kwargs)
        log_metric("spy/mean", 1)
        log_metric("spy/mean", 2)
        log_extra("tag", ["x", "y"])
        return [None, True]

    seen, chat = {}, [{"role": "user", "content": "hi"}]
    rows = [{"prompt": chat, "level": 1, "completion": "reference"}, {"prompt": "hi", "topic": "sums"}]
    grades = Grader([spy]).grade(rows, ["a", "b"], [[1], [2]], trainer_state="state")
    assert seen == {
        "prompts": [chat, "hi"],
        "completions": [[{"role": "assistant", "content": "a"}], "b"],
        "completion_ids": [[1], [2]],
        "trainer_state": "state",
        "level": [1, None],
        "topic": [None, "sums"],
    }
    assert (grades.total, grades.correct, grades.left_out) == ([None, 1.0], [None, None], 0)
    assert (grades.metrics, grades.extras) == ({"spy/mean": 1.5}, {"tag": ["x", "y"]})


def test_weights_options_and_repeated_names(plugin):
    mine = plugin("async def mine(completions, level, scale=1): return [scale * n or None for n in level]")
    grades = Grader([length, mine | {"weight": -0.5, "options": {"scale": 10}}, mine]).grade(ROWS, TEXTS)
    assert grades.by_function == {"length": [1, 3, 5], "mine": [None, 10, 20], "mine_2": [None, 1, 2]}
    assert grades.total == [1, -1, -3]


@pytest.mark.parametrize(
    "source",
    [
        "def mine(completions, **kwargs): return [kwargs['size'] for _ in completions]",
        "def mine(completions, **kwargs): return [int(f'{kwargs[\"size\"]}')] * 3",
        "def inner(completions, size): return [size] * 3\n"
        "def mine(**kwargs): return inner(kwargs['completions'], kwargs['size'])",
        "exec('def mine(completions, **kwargs): return [kwargs[\"size\"]] * 3')",
    ],
    ids=["comprehension", "f_string", "wrapper", "no_source"],
)
def test_an_option_reaches_a_function_through_its_kwargs(plugin, source):
    assert Grader([plugin(source, options={"size": 2})]).grade(ROWS, TEXTS).total == [2, 2, 2]


def test_async_functions_run_together():
    barrier = asyncio.Barrier(2)

    async def meet(completions):
        await asyncio.wait_for(barrier.wait(), 5)
        return [1] * len(completions)

    assert Grader([meet, meet]).grade(ROWS, TEXTS).total == [2, 2, 2]


def test_trls_own_rewards_work_unchanged():
    rewards = [
        "trl.rewards:accuracy_reward",
        "trl.rewards:think_format_reward",
        {
            "name": "trl.rewards:get_soft_overlong_punishment",
            "options": {"max_completion_len": 4, "soft_punish_cache": 2},
        },
    ]
    rows = [{"prompt": [{"role": "user", "content": "?"}], "solution": r"$\frac{1}{3}$"}] * 2
    grader = Grader(rewards)
    grader.check(rows)
    grades = grader.grade(rows, [r"<think>So</think> \boxed{\frac{1}{3}}", r"\boxed{2}"], [[1], [1, 2, 3]])
    assert list(grades.by_function.values()) == [[1, 0], [1, 0], [0, -0.5]]


def test_a_function_may_use_signals_as_math_verify_does():
    def timed(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return [1] * len(completions)

    assert Grader([timed]).grade(ROWS, TEXTS).total == [1, 1, 1]


FAULTS = {
    "raise KeyError('gone')": r"raised KeyError\('gone'\) \(rewards.py, line",
    "sys.exit(0)": "raised SystemExit",
    "return float('nan')": "returned nan",
    "return -float('inf')": "returned -inf",
    "return 1e39": r"returned 1e\+39",
    "return '1'": "returned '1'",
    "time.sleep(60)": "did not return in 0.2 s",
    "re.match('(a*)*b', 'a' * 99)": "did not return",
    "while True:\n            try: time.sleep(1)\n            except BaseException: pass": "did not return",
    "try: time.sleep(60)\n        except: pass": "did not return",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_stops_with_the_function_and_sample_or_leaves_that_sample_out(plugin, fault):
    source = f"def one(text):\n    if text == 'bad':\n        {fault}\n    return 1\n"
    mine = plugin(source + "def mine(completions): return [one(text) for text in completions]", timeout=0.2)
    with pytest.raises(RewardError, match=f"(?s)mine failed on sample 2 of 3: it {FAULTS[fault]}.*question 1.*'bad'"):
        Grader([length, mine]).grade(ROWS, TEXTS)
    grades = Grader([length, mine], on_error="skip").grade(ROWS, TEXTS)
    assert (grades.total, grades.left_out) == ([2, None, 6], 1)


@pytest.mark.parametrize(
    "source",
    [
        "def mine(completions): return [time.sleep(3 * (text == 'bad')) or 1 for text in completions]",
        "async def mine(completions): return [await asyncio.sleep(60 * (text == 'bad'), 1) for text in completions]",
        "async def mine(completions): return [time.sleep(3 * (text == 'bad')) or 1 for text in completions]",
        "def mine(completions): return [1 for text in completions if text != 'bad']",
    ],
)
def test_faults_off_the_main_thread(plugin, source):
    with ThreadPoolExecutor(1) as thread:
        grades = thread.submit(Grader([plugin(source, timeout=0.3)], "skip").grade, ROWS, TEXTS).result()
    assert grades.total == [1, None, 1]


@pytest.mark.parametrize("result", ["[1.0]", "1.0", "None", "[0.0] * 4"])
def test_the_wrong_count_never_becomes_a_reward(plugin, result):
    mine = plugin(f"def mine(completions): return {result}")
    with pytest.raises(RewardError, match=r"mine failed .* it returned"):
        Grader([mine]).grade(ROWS, TEXTS)
    assert Grader([mine], "skip").grade(ROWS, TEXTS).total == [None] * 3


def test_mixed_tasks_are_graded_each_by_its_own_reward():
    rows = [
        {"answer": "4", "puzzle": None, "nums": float("nan")},
        {"answer": "", "puzzle": "0204301001404020"},
        {"task": "countdown", "nums": [1, 2], "target": 3, "answer": "7"},
    ]
    with Grader(["math", "sudoku", "countdown", {"name": "format", "weight": 0.5}]) as grader:
        grader.check(rows)
        grades = grader.grade(rows, [r"\boxed{5}", "1234341221434321", "<answer>1 + 2</answer>"])
        with pytest.raises(RewardError, match="No reward applies to row 4"):
            grader.check([*rows, {"prompt": "no answer"}])
    assert grades.by_function["math"] == [0, None, None]
    assert (grades.total, grades.correct) == ([0.5, 1, 1.5], [False, True, True])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 0, 0, 0]),
        ({"style": "boxed"}, [1, 0, 0, 0, 0]),
        ({"style": "answer_tag"}, [0, 1, 0, 0, 0]),
        ({"style": "hashes"}, [0, 0, 1, 0, 0]),
        ({"pattern": "So.*1"}, [0, 0, 1, 0, 0]),
    ],
)
def test_format(options, expected):
    texts = [r"So $\boxed{1}$.<|eot_id|>", "<answer>1</answer>", "So\n#### 1", r"\boxed{}", r"\boxed{1}" + " and" * 30]
    assert Grader([{"name": "format", "options": options}]).grade([{}] * 5, texts).total == expected


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("maths", "Did you mean 'math'"),
        ("math", "math needs the column `answer`.*'level'"),
        ({"name": "sudoku", "options": {"partal": True}}, "Did you mean 'partial'"),
        ({"name": "sudoku", "timeout": 1}, "takes no timeout"),
        ({"name": "code", "options": {"sandbox": "none"}}, "limits_only"),
        ({"name": "math", "weight": float("nan")}, "weight"),
        ("absent.py:mine", "There is no file"),
        ("absent.module:mine", "No module named"),
        ("json:load_s", "Did you mean 'loads'"),
    ],
)
def test_bad_settings_are_refused(reward, message):
    with pytest.raises(UserError, match=message):
        Grader([reward]).check(ROWS)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("def mine(completions, levels, **kwargs): ...", {}, "needs 'levels'.*Did you mean 'level'"),
        ("def mine(completions, scale=1): ...", {"size": 2}, "no option 'size'"),
        ("def mine(completions, scale=1, **kwargs): return kwargs['x']", {"scales": 2}, "Did you mean 'scale'"),
        ("def mine(completions, level=1): ...", {"level": 2}, "both a column and an option"),
        ("def mine(text): ...", {}, "must take `completions`"),
        ("def mine(:", {}, "SyntaxError"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused(plugin, source, options, message):
    with pytest.raises(UserError, match=message):
        Grader([plugin(source, options=options)]).check(ROWS)


def test_a_timeout_off_the_main_thread_lets_the_reward_release_its_lock():
    lock = threading.Lock()

    def judge(completions):
        with lock:
            time.sleep(0.3 * (completions == ["slow"]))
        return [1.0]

    with Grader([{"name": judge, "timeout": 0.2}], "skip") as grader, ThreadPoolExecutor(1) as pool:
        assert [pool.submit(grader.grade, [{}], [text]).result().total for text in ("slow", "fast")] == [[None], [1.0]]
