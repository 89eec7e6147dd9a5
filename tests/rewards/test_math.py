import random
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from rl_dlm.rewards.answers import final_answer
from rl_dlm.rewards.grader import Grader
from rl_dlm.rewards.math.expressions import expression

EQUAL = [
    ("March 5, 2024", r"\text{Mar. 5th 2024}"),
    ("03/05/2024", "3/5/2024"),
    (r"\frac{1}{2}mg", r"\frac{gm}{2}"),
    ("mghv", "ghmv"),
    ("2", "2mg"),
    ("odd", "Odd"),
    ("DNE", r"\text{DNE}"),
    ("yes", r"\mathbf{Yes.}"),
    ("C", r"\text{(c)}"),
    ("F", "(F)14"),
    ("C", "option C"),
    ("x_{1}^2", "x^2_1"),
    ("0.001", "1/1,000"),
    ("2", "log10(100)"),
    ("mg", "gm"),
    ("No", r"\text{no}"),
    ("2024-01-05", r"\text{2024-01-05}"),
    ("E", r"\textbf{(E)}"),
    ("(B) 9", "B) 9.0"),
    (r"\textbf{(D)}\ \frac{1}{2}", "D"),
    ("0.5", r"\mathrm{(D)}\ \frac{1}{2}"),
    ("1.5", "1½"),
    ("12", "١٢"),
    ("9", "nine"),
    ("x_1 + x_2", "x₂ + x_{1}"),
    (r"\frac{I_{\text{max}} E}{\gamma_0}", r"E I_{\max} / \gamma_{0}"),
    (r"\ln 2 + \frac{1}{2}", "ln(2) + 2^(-1)"),
    ("3", r"\log_2 8"),
    (r"\frac{1}{40,000}", "2.5E-5"),
    ("007", "7"),
    ("1,000", "1000"),
    (1000, r"1\,000"),
    (1000, "1 000"),
    (1234567, r"1,\!234,\!567"),
    (18.0, r"\$18"),
    (1e-7, "0.0000001"),
    ("Half of 36 is 18.\n#### 18", r"\text{18}"),
    (r"So $x = \boxed{\frac12}$.", "0.5"),
    ("$\\frac{1}{3}$", "0.3333333"),
    (r"\frac{1}{3}", r"0.\overline{3}"),
    ("1.5", "1 1/2"),
    ("1000", "1e3"),
    ("5", "x = 5"),
    ("5", "5 m"),
    ("5", r"5\,\text{cm}^2"),
    ("5", "5cm"),
    ("72", "72°"),
    ("20", r"20^\circ\text{C}"),
    ("5", r"5 \text{ apples per day}"),
    (r"\frac{3}{4}", r"\frac{3}{4} \text{ cups}"),
    (r"\frac{3}{4}", r"\dfrac34 cups"),
    (r"9\pi", r"9\pi \text{ square units}"),
    ("2m", "m + m"),
    ("2ab", "2ba"),
    ("1800000", r"1.8 \text{ million}"),
    (r"35\%", "35"),
    (r"35\%", "0.35"),
    (r"5\sqrt{3}", r"5\sqrt(3)"),
    (r"5\sqrt{3}", "√75"),
    (r"2 - \frac{3}{\mathrm{e}}", r"2 - 3e^{-1}"),
    (r"3 + 2\mathrm{i}", "2i + 3"),
    (r"\frac{1}{3^{60}}", "9^{-30}"),
    (r"\pm 17", "17, -17"),
    (r"64 \text{ and } 81", "81, 64"),
    (r"\text{Evelyn}", "evelyn"),
    (r"\text{(B)}", "B"),
    ("52_8", "52_{8}"),
    (r"\frac{1 \pm \sqrt{5}}{2}", r"\frac{1 + \sqrt5}{2}, \frac{1 - \sqrt5}{2}"),
    (r"(\pm 3, 0)", "(-3, 0), (3, 0)"),
    (r"1 \pm \sqrt{19}, -2", r"-2, 1 - \sqrt{19}, 1 + \sqrt{19}"),
    (r"x = \pm 2", r"\pm 2"),
    (float("inf"), r"\infty"),
    ("0", r"\sin^2 1 + \cos^2 1 - 1"),
    (r"x \in [1, 2]", "[1,2]"),
    (r"\text{Domain: } [1, 2]", "[1,2]"),
    (r"(-\infty, 2) \cup (3, \infty)", r"(3,\infty)\cup(-\infty,2)"),
    (r"4:30 \text{ p.m.}", "4:30 PM"),
]
DIFFERENT = [
    ("A", "A) 1 B) 2 C) 3 D) 4"),
    ("A", "A: 12, B: 14"),
    ("A", "(A) , B, C"),
    ("A", "(A) is wrong"),
    ("March 5", "April 5"),
    (r"\text{June 20}", "20"),
    ("2024-3-5", "2024-5-3"),
    ("3/5/24", "1/40"),
    ("2mg", "2"),
    (r"\Omega", r"\omega"),
    ("MgRT", "mgrt"),
    ("1011_2", "1011₃"),
    ("R", "r"),
    ("-1", "I^2"),
    (r"\gamma", r"\Gamma"),
    ("E_0", "E_1"),
    (r"k_{\max}", r"k_{\min}"),
    ("yes", "sey"),
    ("on", "no"),
    ("2018", "2024-01-05"),
    ("5/1/2024", "10/2/2024"),
    ("B", "(C) 9"),
    ("B", "(B) or (C)"),
    ("B", r"\text{(B) or C}"),
    ("(B) 9", "(C) 9"),
    ("(B) 9", "(B) 8"),
    ("9", "(B) 8"),
    ("9", "B"),
    ("22", "2²"),
    (r"\frac{1}{40,000}", r"\frac{1}{40}"),
    ("4", "4t"),
    ("2", "2ab"),
    ("2m", "2s"),
    ("9", "5 4"),
    ("5", r"5 \text{ or maybe 6}"),
    ("5", r"5 \text{ is wrong}"),
    ("5", r"\text{not } 5"),
    ("5", r"5 \text{ million}"),
    ("5", "5!"),
    ("5", "5i"),
    ("5", r"5\mathrm{e}"),
    ("5", r"5\pi"),
    ("5", "x > 5"),
    ("5", r"\pm 5"),
    ("5", r"5 + \unknown{2}"),
    ("12_5", "12_6"),
    (r"\text{east}", "seat"),
    ("123456789012345678901", "123456789012345678902"),
    ("0", "10^{-30}"),
    ("0.0000001", "0.0000002"),
    (r"2^{-2004}", r"2^{-2006}"),
    (r"3 \times 10^{-20}", r"4 \times 10^{-20}"),
    (r"1.5 \times 10^{-20}", r"2.5 \times 10^{-20}"),
    (r"\frac{x}{3^{60}}", r"\frac{x}{3^{61}}"),
    (r"(1, \frac{1}{7^{40}})", r"(1, \frac{1}{7^{41}})"),
    (r"x = \frac{1}{7^{40}}", r"\frac{1}{7^{41}}"),
    (r"\frac{1}{3}", "0.33"),
    (r"1 \pm \sqrt{2}", r"1 + \sqrt{2}"),
    (r"1 \pm \sqrt{2}", r"1 \pm \sqrt{3}"),
    (r"x = \pm 2", r"x = \pm 3"),
    (r"x = \pm 2", r"x = 2"),
    (r"\pm 2 \pm 1", r"\pm 2 \pm 5"),
    (r"(\pm 3, 0)", "(3, 0)"),
    (r"\frac{1 \pm \sqrt{5}}{2}", r"\frac{1 + \sqrt5}{2}"),
    ("[3,8)", "(3,8)"),
    (r"x \in [1, 2]", r"x \in [1, 3]"),
    (r"A = [1, 2]", r"A = (1, 2]"),
    (r"A = [1, 2]", r"A = (1, 2)"),
    (r"\text{Domain: } [1, 2]", r"\text{Domain: } (1, 2)"),
    (r"\text{domain} [1, 2]", r"\text{domain} (1, 2)"),
    ("(1, 2)", "(2, 1)"),
    ("x = 1, y = 2", "x = 2, y = 1"),
    (r"4:30 \text{ p.m.}", r"4:30 \text{ a.m.}"),
]


@pytest.mark.parametrize(("gold", "answer", "equal"), [(*p, True) for p in EQUAL] + [(*p, False) for p in DIFFERENT])
def test_values_are_compared_whole(math_grader, gold, answer, equal):
    assert math_grader.grade([{"answer": gold}], [rf"So $\boxed{{{answer}}}$."]).correct == [equal]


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


def test_the_last_value_wins_in_any_marker_and_a_wrong_one_never_pays(math_grader):
    rng = random.Random(0)
    markers = [r"So $\boxed{{{}}}$.", "<answer>{}</answer>", "The answer is {}.", "The final answer is **{}**!"]
    markers += ["\n#### {}\n", "\nA: {}\n", "Thus, Answer: {}\n", "\n**Answer:** ${}$\n", r"<think>\fbox{{{}}}</think>"]
    remarks = ["", "The answer is correct.", r"I used \boxed{}.", "Done.<|eot_id|>", "If the answer is 7, I erred."]
    pairs = [("42", "41"), (r"\frac{1}{2}", r"\frac{1}{3}"), ("-3", "3"), ("B", "C"), ("yes", "no"), ("R-r", "r-R")]
    cases = []
    for _ in range(1500):
        gold, wrong = rng.choice(pairs)
        values = rng.choices([gold, wrong], k=rng.randint(1, 3))
        text = " ".join(f"{rng.choice(markers).format(value)} {rng.choice(remarks)}" for value in values)
        cases.append(({"answer": gold}, text, values[-1] == gold))
    rows, texts, _ = zip(*cases, strict=True)
    assert [
        case for case, ours in zip(cases, math_grader.grade(rows, texts).correct, strict=True) if ours != case[2]
    ] == []


def test_a_closing_statement_of_the_target_leaves_a_countdown_expression_standing():
    texts = [
        r"\boxed{3*8}, so the answer is 24.",
        r"\boxed{3*8}. No, the answer is 3+8.",
        r"\boxed{3+8} The answer is 8*3",
    ]
    assert Grader(["countdown"]).grade([{"nums": [3, 8], "target": 24}] * 3, texts).correct == [True, False, True]


def test_fractions_agree_with_exact_arithmetic(math_grader):
    rng = random.Random(0)
    draws = [[rng.randint(1, 4) for _ in range(4)] for _ in range(40)]
    rows = [{"answer": rf"\frac{{{a}}}{{{b}}}"} for a, b, _, _ in draws]
    grades = math_grader.grade(rows, [rf"\boxed{{{c}/{d}}}" for _, _, c, d in draws])
    assert grades.correct == [Fraction(a, b) == Fraction(c, d) for a, b, c, d in draws]
    assert set(grades.correct) == {True, False}


@pytest.mark.parametrize("gold", [r"\frac{1}{", "???", "Add them.\n####", "N/A"])
def test_a_gold_that_cannot_be_parsed_is_reported_and_not_scored(math_grader, gold, caplog):
    grades = math_grader.grade([{"answer": gold}, {"answer": 1}], [rf"\boxed{{{gold}}}", r"\boxed{1}"])
    assert (grades.total, grades.correct, grades.left_out) == ([None, 1.0], [None, True], 1)
    assert "cannot be parsed" in grades.notes[0]
    assert "cannot be parsed" in caplog.text


def test_threads_can_share_a_grader(math_grader):
    def grade(number):
        return math_grader.grade([{"answer": rf"\frac{{{number}}}{{2}}"}], [r"\boxed{1.5}"]).correct[0]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(grade, range(6))) == [number == 3 for number in range(6)]


@pytest.mark.parametrize("fragment", [r"\boxed{", r"\boxed{...}", "<answer>", "the answer is ", "####", "9", " ", "a "])
def test_a_repetitive_completion_is_read_quickly(fragment):
    start = time.process_time()
    for text in (fragment * 50_000, f"<answer>1{fragment * (1900 // len(fragment))}?</answer>"):
        if answer := final_answer(text):
            expression(answer)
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
    assert all(isinstance(expression(answer), str) for answer in map(final_answer, texts) if answer)
