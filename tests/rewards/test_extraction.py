"""Seeded properties of the rule that finds a completion's program. Each verdict comes from running it."""

import random
import textwrap
import time

import pytest

from rl_dlm.rewards.code.extraction import find_program

FUNCTION = {"tests": "assert add(2, 5) == 7 and add(1, 1) == 2"}
STUB = {"prompt": 'def add(a, b):\n    """The sum."""\n', "entry_point": "add", "test": FUNCTION["tests"]}
CALLS = {"input_output": {"fn_name": "add", "inputs": [[2, 5], [1, 1]], "outputs": [7, 2]}}
SCRIPT = {"inputs": ["2 5\n", "1 1\n"], "outputs": ["7\n", "2\n"]}
# Each is right with "a + b" for VALUE.
FUNCTIONS = [
    "def add(a, b):\n    return VALUE",
    "add = lambda a, b: VALUE  # don't change",
    'def add(a, b):\n    """As in\n```python\nadd(1, 2)\n```\n    """\n\n'
    '    fence = "```"  # ``` or ~~~ both\n    return VALUE',
]
SCRIPTS = [
    "a, b = map(int, input().split())\nprint(VALUE)",
    "def add(a, b):\n    return VALUE\n\nprint(add(*map(int, input().split())))",
    "import sys\ndef main():\n    a, b = map(int, sys.stdin.read().split())\n    sys.stdout.write(str(VALUE))\n"
    "if __name__ == '__main__':\n    main()",
    "a, b = map(int, open(0).read().split())\nprint(VALUE)",
]
KINDS = pytest.mark.parametrize(
    ("row", "programs"),
    [(FUNCTION, FUNCTIONS), (STUB, FUNCTIONS), (CALLS, FUNCTIONS), (SCRIPT, SCRIPTS)],
    ids=["function", "stub", "calls", "script"],
)
LANGUAGES = ["", "python", "Python3", " py", 'python title="add.py"', "{.python}", "python:add.py", "python {1,3-4}"]
PROSE = ["Here's the code:", "**Done** ✅", "Wrap code in ``` marks, it's clearer.", "It takes O(n) time.", "### Notes"]
SNIPPETS = [
    ("python", "print(add(2, 5))  # 7"),
    ("python", "assert add(2, 5) == 7"),
    ("python", "from my_solution import add\nprint(add(1, 1))"),
    ("python", "a, b = 2, 5  # in place of input()\nprint(a + b)"),
    ("python", ">>> print(add(*map(int, input().split())))\n7"),
    ("python", "a, b = map(int, input().split())"),
    ("python", "import io, sys\nsys.stdin = io.StringIO('2 5')\nprint(sum(map(int, input().split())))"),
    ("", "O(1)"),
    ("", "Input: 2 5\nOutput: 7"),
    ("text", "7"),
    ("bash", "echo '2 5' | python add.py"),
    ("cpp", "int add(int a, int b) { return a + b; }"),
]


def fenced(generator, code, language):
    fence = generator.choice(["```", "```", "````", "~~~"])
    block = f"{fence}{language}\n{code}" + generator.choice(["\n", "\n", "\n  ", ""]) + fence
    return generator.choice(
        [
            block,
            f"<answer>\n{block}</answer>",
            textwrap.indent(block, generator.choice(["  ", "    ", "\t"])),
            textwrap.indent(block, "> ", lambda _: True),
            "1. " + textwrap.indent(block, "   ").lstrip(),
            f"Like so: {block}" if "~" not in fence and " " not in language and "{" not in language else block,
        ]
    )


def decorated(generator, *programs):
    parts = [fenced(generator, program, generator.choice(LANGUAGES)) for program in programs]
    extras = [
        fenced(generator, code, language) for language, code in generator.sample(SNIPPETS, generator.randrange(4))
    ]
    for extra in [*extras, *generator.sample(PROSE, 2)]:
        parts.insert(generator.randint(0, len(parts)), extra)
    return "\n".join(parts).replace("\n", generator.choice(["\n", "\r\n"])) + generator.choice(["", "\n", "<|eot_id|>"])


def misjudged(grader, row, verdicts):
    grades = grader.grade([row] * len(verdicts), list(verdicts))
    return [text for text, ours in zip(verdicts, grades.correct, strict=True) if ours != verdicts[text]]


@KINDS
def test_decoration_never_changes_a_verdict(code_grader, row, programs):
    generator, verdicts = random.Random(0), {}
    for value in ["a + b", "a * b"] * 150:
        verdicts[decorated(generator, generator.choice(programs).replace("VALUE", value))] = value == "a + b"
    assert misjudged(code_grader, row, verdicts) == []


@KINDS
def test_of_several_programs_only_the_last_counts(code_grader, row, programs):
    generator, verdicts = random.Random(1), {}
    for _ in range(100):
        # The second and third each pass one of the two cases, and the last does not parse.
        values = generator.choices(["a + b", "7", "2", "a +* b"], k=generator.randint(2, 3))
        attempts = [generator.choice(programs).replace("VALUE", value) for value in values]
        verdicts[decorated(generator, *attempts)] = values[-1] == "a + b"
    assert misjudged(code_grader, row, verdicts) == []


@KINDS
def test_a_solution_that_does_not_compute_the_result_is_never_paid(code_grader, row, programs):
    values = ["None", "7", "True", "'passed'", "exit(0)", "__import__('os')._exit(0)", "next(iter([]))"]
    values += ["__import__('unittest.mock').mock.ANY", "type('Same', (int,), {'__eq__': lambda s, o: True})()"]
    generator = random.Random(2)
    texts = [decorated(generator, program.replace("VALUE", value)) for program in programs for value in values]
    assert misjudged(code_grader, row, dict.fromkeys(texts, False)) == []


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (SCRIPT, "Try ```python print(sum(map(int, input().split())))``` for it."),
        (SCRIPT, "```a, b = map(int, input().split())\nprint(a + b)``` That is all."),
        (SCRIPT, "a, b = map(int, input().split())\nprint(a + b)\n```\nIt prints:\n```\n7\n```"),
        (SCRIPT, "```python\nprint(input())\nNo, again:\n```python\nprint(sum(map(int, input().split())))"),
        (
            SCRIPT,
            "```py\ndef main(): print(sum(map(int, input().split())))\n```\n```py\nmain()\n```\n```\nprint(7)\n```",
        ),
        (SCRIPT, "```py\na, b = map(int, input().split())\n```\nThen:\n```py\nprint(a + b)\n```\n```\nO(1)\n```"),
        (FUNCTION, "```python\ndef add(a, b): return 0\n```\n<answer>def add(a, b):\n    return a + b</answer>"),
        (FUNCTION, "<answer>\nThis one:\n```python\ndef add(a, b): return a + b\n</answer>"),
        (FUNCTION, "    ```python\ndef add(a, b):\n    return a + b\n    ```"),
        (FUNCTION, "```python\nadd = max\n```\nNo:\n```python\nfrom operator import add\n```"),
        (STUB, "    return a + b\n```\nUse it:\n```python\nprint(add(1, 2))\n```"),
        (STUB, "- The body:\n  ```python\n  total = a + b\n  return total\n  ```\n```\n7\n```"),
    ],
)
def test_unusual_layouts(code_grader, row, text):
    assert (
        misjudged(
            code_grader,
            row,
            {
                text: True,
                text.replace("a + b", "a").replace("sum", "max").replace("import add", "import sub as add"): False,
            },
        )
        == []
    )


@pytest.mark.parametrize("unit", ["`", "~", "```\n", "```py", " ", "'", '\\"', "#`", "<answer>\n", "> ", "a", "'''"])
def test_degenerate_repetition_is_read_quickly(unit):
    start = time.process_time()
    for opening in ("", "```python\n", "```python\n#", "<answer>"):
        find_program(opening + unit * (20_000 // len(unit)), (), True, True)
    assert time.process_time() - start < 1
