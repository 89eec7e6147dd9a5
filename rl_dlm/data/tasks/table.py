"""The built-in tasks, by the name that a recipe gives as `data.task`."""

from rl_dlm.data.tasks.arithmetic import Arithmetic
from rl_dlm.data.tasks.base import GeneratedTask, Task
from rl_dlm.data.tasks.code import Code
from rl_dlm.data.tasks.countdown import Countdown
from rl_dlm.data.tasks.grammar import Grammar
from rl_dlm.data.tasks.gsm8k import GSM8K
from rl_dlm.data.tasks.math import Math
from rl_dlm.data.tasks.motif import Motif
from rl_dlm.data.tasks.orders import Orders
from rl_dlm.data.tasks.preference import Preference
from rl_dlm.data.tasks.reasoning_gym import ReasoningGym
from rl_dlm.data.tasks.running_sum import RunningSum
from rl_dlm.data.tasks.sorting import Sorting
from rl_dlm.data.tasks.sudoku import Sudoku
from rl_dlm.data.tasks.text import Text

TASKS: dict[str, type[Task]] = {
    "gsm8k": GSM8K,
    "math": Math,
    "countdown": Countdown,
    "sudoku": Sudoku,
    "code": Code,
    "text": Text,
    "preference": Preference,
    "running_sum": RunningSum,
    "sorting": Sorting,
    "arithmetic": Arithmetic,
    "orders": Orders,
    "grammar": Grammar,
    "motif": Motif,
    "reasoning_gym": ReasoningGym,
}
GENERATED_TASKS = [name for name, task in TASKS.items() if issubclass(task, GeneratedTask)]
WITHOUT_ROWS = (None, "text", "preference")
"""The values of `data.task` that bring no rows of their own."""
