"""The `math` task: MATH's problems. Its training set has no answer column, so the gold is the solution's last box."""

from rl_dlm.data.cells import required_prompt, required_text
from rl_dlm.data.rows import is_blank
from rl_dlm.data.tasks.base import Task, UngradableRow
from rl_dlm.rewards.answers import last_box
from rl_dlm.rewards.cells import Row


class Math(Task):
    hub = {"train": {"name": "ankner/math-500"}, "test": {"name": "HuggingFaceH4/MATH-500"}}

    def read(self, row: Row) -> Row:
        row = row | {"prompt": required_prompt(row, "problem", "question")}
        if not is_blank(row.get("solution")):
            solution = required_text(row, "solution")
            row = {"completion": solution} | row
            if is_blank(row.get("answer")):
                box = last_box(solution)
                if not (box and box.text):
                    raise UngradableRow("it has no 'answer', and its 'solution' has nothing in \\boxed{}.")
                row["answer"] = box.text
        return row | {"answer": required_text(row, "answer")}

    def template(self) -> str:
        return "{prompt}\n\nReason step by step, and put the final answer in \\boxed{}."
