"""The `text` task: plain texts, each the completion of an empty prompt."""

from rl_dlm.data.cells import required_text
from rl_dlm.data.tasks.base import Task
from rl_dlm.rewards.cells import Row


class Text(Task):
    has_prompt = False

    def read(self, row: Row) -> Row:
        return row | {"prompt": "", "completion": required_text(row, "text", "completion")}
