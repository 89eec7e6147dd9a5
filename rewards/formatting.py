"""The `format` reward: 1 for a completion that ends with a marked answer, right or wrong."""

import re
from collections.abc import Callable

from .answers import last_box, last_tag, without_special_tokens
from .base import Outcome, Reward, RewardInputs, Score
from .config import FormatOptions

_FINDERS = {"any": (last_box, last_tag), "boxed": (last_box,), "answer_tag": (last_tag,)}
_MAX_TAIL = 80  # room to finish the sentence that holds the answer


class FormatReward(Reward):
    name = "format"

    def __init__(self, options: FormatOptions) -> None:
        self._options = options

    def start(self, inputs: RewardInputs) -> Callable[[], list[Outcome]]:
        return lambda: [Score(float(self._has_format(without_special_tokens(text).strip()))) for text in inputs.texts]

    def _has_format(self, text: str) -> bool:
        if self._options.pattern is not None:
            return re.fullmatch(self._options.pattern, text, re.DOTALL) is not None
        if self._options.style == "hashes":
            return re.search(r"#### ?[^\s#]", text.rpartition("\n")[2]) is not None
        found = [answer for find in _FINDERS[self._options.style] if (answer := find(text))]
        answer = max(found, key=lambda each: each.end, default=None)
        return answer is not None and bool(answer.text) and len(text) - answer.end <= _MAX_TAIL
