"""The `gsm8k` task: word problems whose gold follows `####`."""

import re

from rl_dlm.data.cells import required_prompt, required_text
from rl_dlm.data.tasks.math import Math
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row


class GSM8K(Math):
    hub = {"train": {"name": "openai/gsm8k", "config": "main"}, "test": {"name": "openai/gsm8k", "config": "main"}}

    def read(self, row: Row) -> Row:
        prompt = required_prompt(row, "question")
        solution, marker, gold = required_text(row, "answer").rpartition("####")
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
