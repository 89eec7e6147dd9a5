"""Rows of GSM8K, MATH, HumanEval and MBPP to a problem, a reference solution and the graders' columns."""

import re

from rl_dlm.data.cells import as_list, cell, text_cell
from rl_dlm.data.files import Row, is_blank
from rl_dlm.errors import UserError


class UngradableRow(UserError):
    """A gap in a public set, which its user cannot mend. Such rows are dropped and counted."""


def gsm8k_row(row: Row) -> Row:
    prompt = text_cell(row, "prompt", "question")
    solution, marker, gold = text_cell(row, "answer").rpartition("####")
    gold = gold.strip()
    if not gold:
        raise UserError("nothing follows #### in 'answer'.")
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", gold):
        gold = gold.replace(",", "")
    row = row | {"prompt": prompt, "answer": gold}
    if marker:
        steps = re.sub(r"<<[^<>]*>>", "", solution).strip()
        row.setdefault("completion", f"{steps}\nThe answer is \\boxed{{{gold}}}.".lstrip())
    return row


def math_row(row: Row) -> Row:
    row = row | {"prompt": text_cell(row, "prompt", "problem", "question")}
    if is_blank(row.get("solution")):
        return row | {"answer": text_cell(row, "answer")}
    solution = text_cell(row, "solution")
    answer = _last_box(solution) if is_blank(row.get("answer")) else text_cell(row, "answer")
    if not answer:
        raise UngradableRow("it has no 'answer', and its 'solution' has nothing in \\boxed{}.")
    return {"completion": solution} | row | {"answer": answer}


def _last_box(solution: str) -> str:
    """MATH's training set has no answer column. A few of its solutions write `\\boxed 2` or `\\fbox{2}`."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)(?![A-Za-z])\s*", solution))
    rest = solution[boxes[-1].end() :] if boxes else ""
    if not rest.startswith("{"):
        return rest.partition("$")[0].strip()
    depth = 0
    for token in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[1 : token.start()].strip()
    return ""


def code_row(row: Row) -> Row:
    problem = text_cell(row, "prompt", "text", "question", "problem")
    cell(
        row,
        "tests",
        "test_list",
        "test",
        "test_cases",
        "input_output",
        "verification_info",
        "outputs",
        "expected_output",
    )
    if f"def {row.get('entry_point')}(" in str(row.get("prompt")):
        return _humaneval_row(row)
    row = row | {key: as_list(row[key]) for key in ("tests", "test_list", "test_imports") if key in row}
    if tests := row.get("test_list"):
        # Only the tests tell the function's name and arguments.
        problem += "\nYour code should pass these tests:\n\n" + (tests if isinstance(tests, str) else "\n".join(tests))
    if not is_blank(row.get("code")):
        row.setdefault("completion", _fenced(text_cell(row, "code")))
    return row | {"prompt": problem}


def _humaneval_row(row: Row) -> Row:
    stub = str(cell(row, "prompt"))
    if not is_blank(row.get("canonical_solution")):
        row = {"completion": _fenced(stub + row["canonical_solution"])} | row
    return row | {"prompt": f"Complete this function.\n\n{_fenced(stub)}"}


def _fenced(code: str) -> str:
    return "```python\n" + code.replace("\r\n", "\n").strip() + "\n```"
