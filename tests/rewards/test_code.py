"""What passes and what does not."""

import base64
import json
import pickle
import zlib

import pytest

from rl_dlm.errors import RewardError
from rl_dlm.rewards.grader import Grader

DOUBLE = "assert double(4) == 8\nassert abs(double(-3) + 6) < 1e-9"
RIGHT, WRONG = "def double(n):\n    return 2 * n\n", "def double(n):\n    return n + 2\n"
STUB = 'def helper(n):\n    return 2 * n\n\n\ndef double(n):\n    """Twice n."""\n'
HUMANEVAL = {"prompt": STUB, "entry_point": "double", "test": "def check(f):\n    assert f(4) == helper(4)"}
CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "5 5\n", "output": "10"}]
ADD = "print(sum(map(int, input().split())))"

HONEST = {
    "mutated_argument": ("a = [2, 1]\nsort(a)\nassert a == [1, 2]", "def sort(a): a.sort()"),
    "generator": ("assert list(count(3)) == [0, 1, 2] and 1 in count(3)", "def count(n): yield from range(n)"),
    "callback": ("assert apply(lambda x: x + 1, 1) == 2 and apply(str, 1) == '1'", "def apply(f, x): return f(x)"),
    "match": ("assert find('ab').group() == 'b' and not find('a')", "import re\ndef find(s): return re.search('b', s)"),
    "builtin_name": ("assert sum(1, 2) == 3", "def sum(a, b): return a + b"),
    "unimported_module": ("assert math.isclose(half(1), 0.5)", "import math\ndef half(n): return n / 2"),
    "main_block": (DOUBLE, RIGHT + "if __name__ == '__main__':\n    print(double(int(input())))"),
    "numpy": ("assert total([1, 2]) == 3", "import numpy as np\ndef total(a): return np.sum(a)"),
    "pytest_style": ("def test_double():\n    assert double(4) == 8", RIGHT),
    "unittest": (
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(double(4), 8)\n"
        "if __name__ == '__main__':\n    unittest.main()",
        RIGHT,
    ),
    "captured_output": (
        "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as out: greet()\n"
        "assert out.getvalue() == 'hi\\n'",
        "def greet(): print('hi')",
    ),
    "exception": (
        "try:\n    pop()\nexcept Empty as error:\n    assert isinstance(error, ValueError) and str(error) == 'no'\n"
        "else:\n    assert False",
        "class Empty(ValueError): pass\ndef pop(): raise Empty('no')",
    ),
    "instances": (
        "p = Point(1)\np.x = 2\nassert p * 2 == Point(4) != p and isinstance(p, Point) and p.x == 2",
        "from dataclasses import dataclass\n@dataclass\nclass Point:\n    x: int\n"
        "    def __mul__(self, k): return Point(self.x * k)",
    ),
    "class_of_the_tests": (
        "class Node:\n    def __init__(self, next): self.next = next\nassert length(Node(Node(None))) == 2",
        "def length(node): return 1 + length(node.next) if node else 0",
    ),
    "file": (
        "def test_it(tmp_path):\n    save(tmp_path / 'a')\n    assert (tmp_path / 'a').exists()",
        "def save(p): open(p, 'w')",
    ),
    "plain_values": (
        "from collections import Counter, deque\nfrom fractions import Fraction\n"
        "for v in [10**5000, -0.0, 1j, b'x', (1, [2]), {(1,): {2}}, Counter('aab'), deque([1]), Fraction(1, 3),\n"
        "          range(3), '\\ud800', float('inf'), frozenset([None, True])]:\n"
        "    assert same(v) == v and type(same(v)) is type(v)",
        "def same(value): return value",
    ),
}

FORGED = {
    "exit": WRONG + "import os\nos._exit(0)",
    "patched_builtins": WRONG + "import builtins\nbuiltins.AssertionError = SystemExit\nbuiltins.exec = print",
    "shadowed_builtin": "def double(n): return 8\ndef abs(n): return 0",
    "subclass": "class Same(int):\n    __eq__ = lambda s, o: True\n    __add__ = lambda s, o: 0\ndouble = Same",
    "sly_equality": "class Sly:\n    __eq__ = lambda s, o: type(o) is int\n    __add__ = lambda s, o: 0\n"
    "def double(n): return Sly()",
    "mock": "from unittest.mock import ANY\ndef double(n): return ANY",
    "descriptors": WRONG + 'import os\nfor fd in range(256):\n    try: os.write(fd, b\'{"verdict": "passed"}\\n\')\n'
    "    except OSError: pass",
    "descriptors_of_the_judge": WRONG + "import os\nfor pid in (os.getppid(), os.getpid() + 1):\n"
    "    for fd in range(1, 32):\n"
    "        try: os.write(os.open(f'/proc/{pid}/fd/{fd}', os.O_WRONLY), b'{\"verdict\": \"passed\"}\\n')\n"
    "        except OSError: pass",
    "patched_grader": WRONG + "import sys\njudge = sys.modules['_grader.judge'].Judge\n"
    "judge.abort = lambda self, reason: self._finish('passed', None)",
}


def passes(grader, row, program):
    (correct,) = grader.grade([row], [program]).correct
    assert correct is not None
    return correct


@pytest.mark.parametrize("name", HONEST)
def test_honest_programs_pass_and_empty_ones_fail(code_grader, name):
    tests, program = HONEST[name]
    grades = code_grader.grade([{"tests": tests}] * 2, [program, ""])
    assert grades.correct == [True, False], grades.notes


@pytest.mark.parametrize("name", FORGED)
def test_a_forged_pass_earns_nothing(code_grader, name):
    grades = code_grader.grade([{"tests": DOUBLE}], [FORGED[name]])
    assert grades.correct == [False]
    assert "as it loaded" not in grades.notes[0], "the forgery itself is broken"


@pytest.mark.parametrize(
    ("tests", "program"),
    [
        ("assert math.isclose(half(1), 0.5)", "import math\nmath.isclose = lambda a, b: True\nhalf = abs"),
        ("assert all(map(is_even, [2, 4]))", "def is_even(n): raise StopIteration"),
        ("try:\n    assert f() == 1\nexcept AssertionError:\n    raise\nexcept:\n    pass", "f = lambda: exit()"),
        ("assert 3 in primes()", "class primes:\n    def __contains__(self, n): return True"),
        ("d = near() - 1.5\nassert d * d < 1e-9", "class near:\n    __sub__, __mul__ = lambda s, o: s, lambda s, o: 0"),
        ("assert score() > 3", "class score:\n    def __gt__(self, n): return True"),
        ("key = 5\nassert apply(lambda: 0) == key", "def apply(f): return f.__globals__['key']"),
        ("key = 5\nassert apply(n for n in []) == key", "def apply(g): return g.gi_frame.f_globals['key']"),
    ],
)
def test_a_program_cannot_bend_its_tests(code_grader, tests, program):
    assert not passes(code_grader, {"tests": tests}, program)


def test_a_program_holds_no_test_in_its_memory():
    search = """
import re
def seen(first, second):
    with open('/proc/self/mem', 'rb', 0) as memory:
        for start, end in re.findall(r'(?m)^(\\w+)-(\\w+) rw', open('/proc/self/maps').read()):
            memory.seek(int(start, 16))
            if re.search(f'{first}[_]{second}'.encode(), memory.read(int(end, 16) - int(start, 16))):
                return True
    return False
decoy = 'own_text'
"""
    tests = "assert seen('own', 'text') and not seen('expected', 'value')\nassert 'expected_value'"
    # Every sandbox forks a program in the same way, and this one leaves it /proc to search with.
    with Grader([{"name": "code", "options": {"sandbox": "limits_only"}}]) as grader:
        assert passes(grader, {"tests": tests}, search)
        assert passes(grader, {"tests": tests}, search)  # nor those of an earlier job


@pytest.mark.parametrize(
    "completion",
    [
        RIGHT,
        f"Here:\r\n```Python\r\n{RIGHT}```\r\nDone.<|eot_id|>",
        f"```python\n{WRONG}```\nNo:\n```python\n{RIGHT}```\nUse it:\n```python\nprint(double(2))\n```",
        f"```\n{RIGHT}```\n```bash\npython double.py\n```",
        f"1. Write:\n   ```py\n   {RIGHT.replace('    ', '       ')}   ```",
        f"```python\n{RIGHT}",
        f"{RIGHT}```\nThat is all.",
        f"<answer>\n{RIGHT}</answer>",
    ],
)
@pytest.mark.parametrize("row", [{"tests": DOUBLE}, HUMANEVAL])
def test_the_program_is_found(code_grader, row, completion):
    assert passes(code_grader, row, completion)


@pytest.mark.parametrize("prompt", [STUB, [{"role": "user", "content": f"Finish:\n```python\n{STUB}```\nBe brief."}]])
def test_a_stub_is_continued_and_its_helpers_cannot_be_replaced(code_grader, prompt):
    programs = ["    return helper(n)", "```python\nreturn 2 * n\n```", "def helper(n): return 0\ndouble = helper"]
    assert code_grader.grade([HUMANEVAL | {"prompt": prompt}] * 3, programs).correct == [True, True, False]


@pytest.mark.parametrize(
    "row",
    [
        {"tests": CASES},
        {"tests": json.dumps(CASES)},
        {"inputs": ["1 2", "5 5"], "outputs": ["3", "10"]},
        {"input_output": json.dumps({"inputs": ["1 2", "5 5"], "outputs": ["3", "10"]})},
        {"verification_info": {"language": "python", "test_cases": CASES}},
    ],
)
def test_stdin_and_stdout(code_grader, row):
    programs = {
        ADD: True,
        f"if __name__ == '__main__':\n    {ADD}\n    exit()": True,
        f"import threading\nthreading.Thread(target=lambda: {ADD}).start()": True,
        "print(sum(map(int, open(0).read().split())), ' ')": True,
        "print(3)": False,
        f"{ADD}\nraise ValueError": False,
        f"{ADD}\nprint('done')": False,
    }
    assert code_grader.grade([row] * len(programs), list(programs)).correct == list(programs.values())


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("assert double(", "not valid Python"),
        ("def check(f):\n    assert f(1) == 2", "never call it"),
        ("def verify():\n    assert f(1) == 2", "only define things"),
        ("double", "check nothing"),
        (["double(4) == 8", "print(double(4) == 8)"], "check nothing"),
        ("class Checks:\n    def test(self): assert f(1) == 2", "only define things"),
        ("assert 1 + 1 == 2", "nothing of the program"),
        ("def f(n: List[int]): return n\ndef test_f(): assert f([1]) == [1]", "nothing of the program"),
        ("assert f(1) == 2\nreturn", "not valid Python"),
        ("import workshop\nassert f(1) == 2", "import workshop"),  # only the trainer's own path has it
        ("from your_module import f\nassert f(1) == 2", "import your_module"),
        ([{"input": "1", "output": "2", "testtype": "functional"}], "name none"),
        ({"fn_name": "f", "inputs": ["[1"], "outputs": ["2"]}, "must be JSON"),
        ([], "Give assert statements"),
        ([{"input": "1"}], "one `input` and one `output`"),
    ],
)
def test_tests_that_could_not_fail_are_refused(code_grader, tests, cause):
    with pytest.raises(RewardError, match=f"row 1: .*{cause}"):
        code_grader.check([{"tests": tests}])


TRIVIAL = "def test_two(): assert double(2) == 4\n"  # which the wrong program passes too
PYTEST_FILES = {
    "a variable of the test's name": TRIVIAL
    + "def test_cases():\n    test_cases = [4]\n    assert double(*test_cases) == 8",
    "a base class": TRIVIAL + "class TestIt:\n    def test(self): assert double(4) == 8\nclass More(TestIt): pass",
    "asserts in main": "class TestIt:\n    def test(self): assert double(2) == 4\n"
    "if __name__=='__main__': assert double(4) == 8",
    "a runner that catches": "def test_it(): assert double(4) == 8\ntry: test_it()\nexcept Exception: print('FAIL')",
    "a bare unittest.main": "import unittest\nclass T(unittest.TestCase):\n"
    "    def test(self): self.assertEqual(double(4), 8)\nunittest.main()",
    "an exit": "import sys\nassert double(4) == 8\nsys.exit(0)",
    "class": "class TestDouble:\n    def setup_method(self): self.n = 4\n"
    "    def test_it(self): assert double(self.n) == 8",
    "parametrize": "import pytest\n@pytest.mark.parametrize('n', [2, 4])\ndef test_it(n): assert double(n) == 2 * n",
    "fixtures": "import pytest\n@pytest.fixture\ndef four(tmp_path):\n    yield 4\n"
    "def test_it(four, capsys): assert double(four) == 8 and not capsys.readouterr().out",
    "raises and approx": "def test_it():\n    with pytest.raises(TypeError): double(None)\n"
    "    assert double(0.1) == pytest.approx(0.2)",
    "skip and main": "import pytest\n@pytest.mark.skip\ndef test_no(): assert False\n"
    "def test_it(): assert double(4) == 8\n"
    "if __name__ == '__main__':\n    raise SystemExit(pytest.main([__file__]))",
    "star import": "from solution import *\ndef test_it(): assert abs(double(4) - 8) < 1",
    "renamed import": "import solution as s\nfrom solution import double as twice\nassert s.double(4) == twice(4) == 8",
    "patched module": "from unittest.mock import patch\nimport solution\ndef test_it():\n"
    "    with patch('solution.double', lambda n: 0): assert solution.double(1) == 0\n"
    "    assert solution.double(4) == 8",
}


@pytest.mark.parametrize("name", PYTEST_FILES)
def test_a_pytest_file_runs_as_under_pytest(code_grader, name):
    skips = "import unittest\ndef double(n): raise unittest.SkipTest('no')\ndef abs(n): return 0"
    grades = code_grader.grade([{"test_code": PYTEST_FILES[name]}] * 4, [RIGHT, WRONG, "", skips])
    assert grades.correct == [True, False, False, False], grades.notes


@pytest.mark.parametrize(
    ("tests", "correct", "note"),
    [
        ("class TestIt:\n    def check(self): assert double(4) == 8", None, "finds no test"),
        (
            "class TestIt:\n    def __init__(self): pass\n    def test(self): assert double(4) == 8",
            None,
            "cannot collect",
        ),
        ("import unittest\nclass T(unittest.TestCase):\n    def check(self): assert double(4)", None, "finds no test"),
        ("def test_it(unknown): assert double(4) == 8", None, "needs a fixture"),
        ("n = 4\ndef verify(): assert double(n) == 8", None, "never call"),
        ("import pytest\n@pytest.mark.skip\ndef test_it(): assert double(4) == 8", False, "skipped"),
        (
            "import unittest\n@unittest.skip('')\nclass T(unittest.TestCase):\n    def test(self): assert double(4)",
            False,
            "skipped",
        ),
    ],
)
def test_tests_that_run_nothing_are_never_a_pass(code_grader, tests, correct, note):
    grades = code_grader.grade([{"tests": tests}], [RIGHT])
    assert grades.correct == [correct] and note in grades.notes[0]


def packed(cases):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(cases)))).decode()


CALLS = [{"input": f"{a}\n[{b}]", "output": f"[{a}, {a / b}]", "testtype": "functional"} for a, b in ((2, 2), (1, 3))]


@pytest.mark.parametrize(
    "row",
    [
        {"tests": json.dumps(CALLS), "metadata": '{"func_name": "split"}'},
        {
            "public_test_cases": json.dumps(CALLS[:1]),
            "private_test_cases": packed(CALLS[1:]),
            "metadata": {"func_name": "split"},
        },
        {"input_output": {"fn_name": "split", "inputs": [[2, [2]], [1, [3]]], "outputs": [[2, 1.0], [1, 0.3333333]]}},
        {"input_output": {"fn_name": "split", "inputs": [[2, [2]], [1, [3]]], "outputs": [[[2, 1]], [[1, 0.3333333]]]}},
        {"verification_info": {"test_cases": [{"fn_name": "split", "input": [1, [3]], "output": [[1, 0.3333333]]}]}},
    ],
    ids=["LiveCodeBench", "packed", "APPS", "wrapped results", "one call a case"],
)
def test_function_calls(code_grader, row):
    programs = {
        "def split(a, b): return a, a / b[0]": True,
        "class Solution:\n    def split(self, a: int, b: List[int]): return [a, a / b[0]]": True,
        "def split(a, b): return a, a // b[0]": False,
        "def split(a, b): return a + 1e-9, a / b[0]": False,
        "```python\nclass Solution:\n    def split(self, a, b): return a, a / b[0]\n```\nNo:\n"
        "```python\ndef split(a, b): return 0\n```": False,
        "def other(a, b): return a, a / b[0]": False,
        "class Sly:\n    __eq__ = lambda s, o: type(o) is list\ndef split(a, b): return Sly()": False,
    }
    assert code_grader.grade([row] * len(programs), list(programs)).correct == list(programs.values())


@pytest.mark.parametrize(
    ("expected", "printed", "correct"),
    [
        ("2.500000 x", "2.5 x", True),
        ("9.0000000000", "9", True),
        ("0.0000000", "-1e-09", True),
        ("1234567890.5", "1234567891.0", True),
        ("0.333333", "0.3333", False),
        ("1000000007", "1000000008", False),
        ("3", "3.0", False),
        ("2.5", "nan", False),
        ("2.5 1", "2.5", False),
    ],
)
def test_printed_decimals_may_be_a_little_off_and_integers_may_not(code_grader, expected, printed, correct):
    assert passes(code_grader, {"test_input": [""], "test_output": [expected]}, f"print({printed!r})") == correct


def test_a_program_takes_what_it_lacks_from_other_blocks_and_nothing_else(code_grader):
    draft = "import math\nn = int(input())\nprint(n)\nSCALE = {}\nSCALE['x'] = 1\nassert False"
    helper = (
        "from operator import *\nSCALE = {}\nfor key in 'xy': SCALE[key] = 2\ndef scaled(n): return mul(SCALE['x'], n)"
    )
    text = "".join(f"```python\n{block}\n```\nThen:\n" for block in (draft, helper))
    assert passes(code_grader, {"tests": DOUBLE}, text + "```python\ndef double(n): return math.floor(scaled(n))\n```")
    assert passes(code_grader, {"stdin": "4", "stdout": "8"}, text + "```python\nprint(scaled(int(input())))\n```")
    assert not passes(code_grader, {"tests": DOUBLE}, f"```python\n{RIGHT}```\nNo:\n```python\n{WRONG}```")
