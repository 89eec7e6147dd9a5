"""Finding the final answer."""

import random
import time

import pytest

from rl_dlm.rewards.answers import final_answers
from rl_dlm.rewards.grader import Grader
from rl_dlm.rewards.math.reading import read

COMPLETIONS = [
    (r"5 \text{ feet}", "The answer is 5 feet in total.", True),
    ("21", "The answer is twenty-one apples.", True),
    ("20", "The answer is twenty-one.", False),
    ("7", "Final Answer: **7** ✅", True),
    ("7", "✅ **Final Answer:** 7", True),
    ("7", "**Final Answer**: 🎉 7 🎉 Hope that helps!", True),
    ("7", "The answer is 7! Hope that helps.", True),
    ("7", "The answer is _7_.", True),
    ("7", "The answer is `7`.", True),
    ("7", "**The answer is 7.** Let me know if you need 2 more.", True),
    ("7", "The answer is **7 apples**.", True),
    ("7", "The answer is **$7**.", True),
    ("7", r"The answer is **\$7.00**.", True),
    ("7", "The answer is $7 and that is all.", True),
    ("7", r"The answer is $\$7$.", True),
    ("7", "The answer is $7$ cm.", True),
    ("7", "The answer is 7 km/h.", True),
    ("7", "The   answer   is    7", True),
    ("7", "#### **7**", True),
    ("7", "<answer> **7** ✅ </answer>", True),
    ("7", "<answer>The answer is 7</answer>", True),
    (r"\frac12", r"The answer is **$\frac{1}{2}$** ✅", True),
    ("-3", "The answer is **-3**.", True),
    ("(1,2)", "The answer is **(1, 2)**.", True),
    ("6", "The answer is 2*3.", True),
    ("8", "The answer is 2**3.", True),
    ("6", "The answer is 2 * 3.", True),
    ("n!", "The answer is n!", True),
    ("B", "Answer: B - 14", True),
    ("B", "The answer is **B**.", True),
    ("B", "The answer is B.", True),
    ("B", "The answer is B) 14 or more.", True),
    ("B", "**Answer: B. Lisbon**", True),
    ("B", "The answer is **B) Lisbon** ✅", True),
    ("B", "The answer is option (B).", True),
    ("B", "The correct option is (B).", True),
    ("B", "The answer is B, Lisbon.", True),
    ("B", "The answer is $B$.", True),
    ("B", r"The answer is \(\text{B}\).", True),
    ("D", "The answer is (D) both (A) and (B).", True),
    ("D", "The answer is (D) Wrong, Not wrong.", True),
    ("D", "The answer is (D) Copper(I) oxide.", True),
    ("B", "The answer is (B) 12 or (C) 14.", False),
    ("C", "The answer is (B) 12 or (C) 14.", False),
    ("B", "The answer is B/C.", False),
    ("B", "The answer is B, C.", False),
    ("B", "The answer is **B** or **C**.", False),
    ("B", "The answer is (B). Or maybe (C).", False),
    ("A", "The answer is:\nA. 12\nB. 14\nC. 16", False),
    ("A", r"\[ \text{The answer is (A)} \]", True),
    ("J", "So the answer is:\n\\[ \\text{The answer is } (J) \\]", True),
    ("12", r"\boxed{12}. The answer is option D.", True),
    ("14", r"\boxed{(C)} \boxed{14}", True),
    ("C", r"\boxed{(C)} \boxed{14}", True),
    ("A,C", "The answer is (A) and (C).", True),
    ("9", r"\boxed{7} or \boxed{8} or \boxed{9}", False),
    ("9", r"$\boxed{8}$, $\boxed{9}$", False),
    ("9", "\\boxed{8}\n\\boxed{9}", False),
    ("9", "<answer>8</answer><answer>9</answer>", False),
    ("9", "The answer is 8. The answer is 9.", False),
    ("9", r"The answer is \boxed{8}. The answer is \boxed{9}.", False),
    ("9", r"The answer is 8 or \boxed{9}.", False),
    ("9", r"\boxed{8}. Alternatively, by symmetry we get \boxed{9}.", False),
    ("9", r"\boxed{8}. It could also be \boxed{9}.", False),
    ("9", r"\boxed{8}. Or maybe the answer is 9.", False),
    ("9", r"\boxed{9} or 8.", False),
    ("9", r"\boxed{9} (or 8)", False),
    ("9", "The answer is 9. Or maybe 8.", False),
    ("9", "The answer is 9. It could also be 8.", False),
    ("9", r"$\boxed{9}$ is wrong.", False),
    ("0.5", r"\boxed{\frac12} or 0.5", True),
    ("0.5", r"\boxed{\frac12} (or $0.5$).", True),
    ("1,2", r"$x = \boxed{1}$ and $x = \boxed{2}$.", True),
    ("7", r"\boxed{3} + \boxed{4} = \boxed{7}", True),
    ("9", r"The side is \boxed{3}, so the area is \boxed{9}.", True),
    ("9", r"\boxed{9}. Or so I think.", True),
    ("9", r"\boxed{9}. Maybe 2 more checks would be good.", True),
    ("Paris", "The answer is **Paris** 🎉", True),
    ("7", "The answer is ***7***.", True),
    ("7", "The answer is *7*.", True),
    ("B", "**Answer: B** Lisbon", True),
    ("x_1+x_2", "The answer is x_2 + x_1.", True),
]


@pytest.mark.parametrize(("gold", "completion", "correct"), COMPLETIONS)
def test_choices_hedges_and_decorated_answers(math_grader, gold, completion, correct):
    assert math_grader.grade([{"answer": gold}], [completion]).correct == [correct]


@pytest.mark.parametrize(
    ("completion", "correct"),
    [
        ("<answer>\n42\n</answer><|eot_id|>", True),
        ("<answer>She pays $42 in all.</answer>", True),
        (r"<answer>The total is \( 42 \).</answer>", True),
        (r"\boxed{41} <answer>42</answer>", True),
        (r"<answer>41</answer> \boxed{42}", True),
        (r"<answer>\boxed{42} after 3 tries</answer>", True),
        (r"\boxed{42}, in \boxed{...} as asked", True),
        (r"\boxed{\boxed{42}}", True),
        ("Add them.\nA: 42", True),
        ("#### Step 1\nAdd them.\n#### 42", True),
        ("The answer is 41. No, the answer is **42**.", True),
        ("The final answer is $42$. I hope it is correct.", True),
        ("The answer is:\n\\[\n42\n\\]", True),
        ("So the answer is 42 dollars, because 6 times 7.", True),
        ("**Answer:** 42", True),
        ("42", False),
        (r"\boxed{41} The answer is 42.", True),
        (r"\boxed{42} No, the answer is 41.", False),
        (r"<answer>42</answer> Answer: 41", False),
        (r"\boxed{42}. The answer is correct.", True),
        (r"\boxed{42}. The answer is an even integer.", True),
        (r"\boxed{42}. So the answer is not 41.", True),
        (r"\boxed{42}. Wait, the answer is not 42.", False),
        (r"\boxed{42}. Wait, the answer is wrong.", False),
        (r"\boxed{42}. No, the answer is nine.", False),
        (r"\boxed{42}. To check the answer: 6 * 7.", True),
        (r"\boxed{42}. If the answer is 41, it is odd.", True),
        ("The answer is 42. The answer is unique.", True),
        (r"\boxed{42}. The answer is correct for all 3 cases.", True),
        (r"\boxed{42}. The answer is rounded to 2 places.", True),
        (r"\boxed{42}. The answer is not 142.", True),
        (r"\boxed{42}. Answer: Janet makes $42 every day from her 9 eggs.", True),
        (r"\boxed{42}. That's not right - the answer is 7.", False),
        (r"\boxed{42}. Wait, the actual answer should be 7.", False),
        (r"\boxed{42}. Correct answer: twelve apples", False),
        ("\\boxed{42}\n**Final Answer**\n7", False),
        (r"\boxed{42}. But the answer is not correct.", False),
        ("The answer is 42, so it must be 43.", False),
        ("The answer is 42 (not really).", False),
        (r"$\boxed 84/2$", True),
        (r"$\boxed 42/5$", False),
        (r"\boxed{42", False),
        (r"\boxed{42} or rather \boxed{4", False),
        ("<answer>42", False),
        ("<answer>41 or 42</answer>", False),
        ("<answer>It is more than 42.</answer>", False),
        ("The answer is not 42.", False),
        ("The answer is 42 or 43.", False),
        ("I don't think the answer is 42.", False),
        ("If the answer is 42, then I am lost.", False),
        ("#### Step 42\nI give up.", False),
        ("Plan A: 42", False),
    ],
)
def test_only_the_final_answer_counts(math_grader, completion, correct):
    assert math_grader.grade([{"answer": "42"}], [completion]).correct == [correct]


def test_a_closing_statement_of_the_target_leaves_a_countdown_expression_standing():
    texts = [
        r"\boxed{3*8}, so the answer is 24.",
        r"\boxed{3*8}. No, the answer is 3+8.",
        r"\boxed{3+8} The answer is 8*3",
    ]
    assert Grader(["countdown"]).grade([{"nums": [3, 8], "target": 24}] * 3, texts).correct == [True, False, True]


@pytest.mark.parametrize(
    "fragment",
    [
        r"\boxed{",
        r"\boxed{...}",
        "<answer>",
        "the answer is ",
        "####",
        "9",
        " ",
        "a ",
        r"\boxed{1} or ",
        "*",
        "**a ",
        "or ",
        "A:\n",
        "(A) ",
    ],
)
def test_a_repetitive_completion_is_read_quickly(fragment):
    start = time.process_time()
    for text in (fragment * 50_000, f"<answer>1{fragment * (1900 // len(fragment))}?</answer>"):
        for answer in final_answers(text):
            read(answer.text)
    assert time.process_time() - start < 1


def test_random_markup_never_crashes_a_grader():
    rng = random.Random(0)
    fragments = [
        r"\boxed{",
        "}",
        "{",
        "<answer>",
        "</answer>",
        "\\",
        "$",
        "1",
        "²",
        "٣",
        "(",
        ")",
        "-",
        "/",
        "0",
        "\0",
        "=",
    ]
    texts = ["".join(rng.choices(fragments, k=rng.randrange(12))) for _ in range(2000)]
    row = {"nums": [1, 10], "target": 77, "puzzle": "0204301001404020"}
    assert not any(Grader(["countdown", "sudoku", "format"]).grade([row] * len(texts), texts).correct)
    assert not any(Grader(["math"]).grade([{"answer": 77}] * len(texts), texts).correct)
