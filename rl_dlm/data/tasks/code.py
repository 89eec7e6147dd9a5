"""The `code` task: rows of HumanEval, of MBPP, or with a prompt and tests."""

from rl_dlm.data.cells import required_cell, required_text
from rl_dlm.data.rows import is_blank
from rl_dlm.data.tasks.base import Task
from rl_dlm.rewards.cells import Row, parse_cell
from rl_dlm.rewards.code.tests import TEST_COLUMNS


class Code(Task):
    hub = {
        "train": {"name": "google-research-datasets/mbpp", "config": "full"},
        "test": {"name": "openai/openai_humaneval"},
    }

    def read(self, row: Row) -> Row:
        problem = required_text(row, "prompt", "text", "question", "problem", "question_content", "instruction")
        required_cell(row, *TEST_COLUMNS)
        if f"def {row.get('entry_point')}(" in str(row.get("prompt")):
            return _humaneval_row(row)
        row = row | {key: parse_cell(row[key]) for key in ("tests", "test_list", "test_imports") if key in row}
        if tests := row.get("test_list"):
            # Only the tests tell the function's name and arguments.
            listed = tests if isinstance(tests, str) else "\n".join(tests)
            problem += f"\nYour code should pass these tests:\n\n{listed}"
        if not is_blank(row.get("starter_code")):  # it names the function that the tests call
            problem += f"\n\nBegin with this code:\n\n{_fenced(required_text(row, 'starter_code'))}"
        if not is_blank(row.get("code")):
            row.setdefault("completion", _fenced(required_text(row, "code")))
        return row | {"prompt": problem}

    def template(self) -> str:
        return "{prompt}\n\nAnswer with the whole solution in one ```python code block."


def _humaneval_row(row: Row) -> Row:
    stub = str(required_cell(row, "prompt"))
    if not is_blank(row.get("canonical_solution")):
        row = {"completion": _fenced(stub + row["canonical_solution"])} | row
    return row | {"prompt": f"Complete this function.\n\n{_fenced(stub)}"}


def _fenced(code: str) -> str:
    return "```python\n" + code.replace("\r\n", "\n").strip() + "\n```"
