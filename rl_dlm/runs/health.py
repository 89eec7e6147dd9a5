"""Says in one line when an RL run goes wrong, from which checkpoint to go on, and how."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from os.path import lexists, relpath
from pathlib import Path
from typing import NamedTuple

from rl_dlm.errors import UserError, one_line
from rl_dlm.runs.changes import Changes
from rl_dlm.runs.folder import RunFolder, step_of
from rl_dlm.runs.forks import changes_batches, changes_evaluation
from rl_dlm.runs.integrity import read_progress
from rl_dlm.runs.layout import RECIPE, is_from_script, is_rl
from rl_dlm.runs.signs import LONG, SHORT, Line, Sign, Signs, Trouble

UNEASY = 0.6
"""The level of a sign from which a run's checkpoints no longer count as good."""
HEADLINES: dict[Trouble, str] = {
    "collapse": "is collapsing",
    "no gradient": "is getting no gradient from most groups",
    "off-policy": "is not sampling from the policy that it trains",
}


class Alarm(NamedTuple):
    step: int
    sign: Sign
    good_step: int
    """The last step whose weights showed no such sign."""


def _newest(checkpoints: Sequence[Path], step: int) -> Path | None:
    return next((each for each in reversed(checkpoints) if step_of(each) <= step), None)


def _changes_figures(changes: Changes) -> bool:
    return changes_batches(changes) or any(key.startswith("script.") for key in changes)


class Health:
    """Follows a run's lines of metrics, beginning with those that its folder holds."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.recipe, self.alarms = folder, folder.read_recipe() or {}, list[Alarm]()
        self._signs = Signs(self.recipe) if is_rl(self.recipe) else None
        self._latest: dict[str, Sign] = {}
        self._good_steps: dict[str, int] = {}
        self._quiet_until: dict[Trouble, int] = {}
        """A trouble is announced again only after a long calm, which ends at this step."""
        forks = folder.read_forks()
        self._step = self._batch_step = 0
        self._fork_step = forks[-1]["step"] if forks else -1
        self._lag = 1 + SHORT // 2 * (self.recipe.get("objective") or {}).get("updates_per_batch", 1)
        """The steps from the middle of a short window of batches to its end."""
        # Figures from before another kind of batch or of evaluation are no yardstick.
        new_scores = max((fork["step"] for fork in forks if changes_evaluation(fork["changes"])), default=-1)
        new_batches = max((fork["step"] for fork in forks if _changes_figures(fork["changes"])), default=-1)
        self._first_step = max(0, new_batches)
        for line in folder.read_metrics():
            if line["step"] > new_batches:
                self.add(line if line["step"] > new_scores else line | {"eval/accuracy": None})

    def add(self, line: Line) -> list[Alarm]:
        """Takes the next line, and returns the alarms that it raises."""
        if self._signs is None:
            return []
        step, updates = line["step"], self.recipe["objective"]["updates_per_batch"]
        if "no_spread_share" in line or "completion_length" in line:  # a new batch
            self._note(self._signs.of_batch(line), step - self._lag)
            self._batch_step = step
        if line.get("eval/accuracy") is not None and "eval/rows" in line:
            self._note(self._signs.of_evaluation(line), step)
        if step <= self._fork_step:  # its alarms were the other run's
            return []
        raised, self._step = [], step
        for trouble in HEADLINES:
            if not (signs := self._uneasy(trouble)):
                continue
            worst = max(signs, key=lambda sign: sign.level)
            if worst.level >= 1 and not self._is_announced(trouble):
                raised.append(Alarm(step, worst, min(map(self._good_step, signs))))
            if worst.level >= 1 or step <= self._quiet_until.get(trouble, -1):
                self._quiet_until[trouble] = step + LONG * updates
        self.alarms += raised
        return raised

    def _is_announced(self, trouble: Trouble) -> bool:
        """Tells whether an alarm covers this trouble. A model that has collapsed gets no gradient either."""
        causes: list[Trouble] = [trouble, "collapse"] if trouble == "no gradient" else [trouble]
        return any(self._step <= self._quiet_until.get(cause, -1) for cause in causes)

    def _note(self, signs: Iterable[Sign], step: int) -> None:
        for sign in signs:
            self._latest[sign.name] = sign
            if sign.level < UNEASY:
                self._good_steps[sign.name] = step

    def _uneasy(self, trouble: Trouble) -> list[Sign]:
        return [sign for sign in self._latest.values() if sign.trouble == trouble and sign.level >= UNEASY]

    def _good_step(self, sign: Sign) -> int:
        step = self._good_steps.get(sign.name, self._first_step)
        was_calm_at_fork = step + 2 * self._lag >= self._fork_step
        return max(step, self._fork_step) if was_calm_at_fork else step

    def good_checkpoints(self, goes_on: bool) -> set[Path]:
        """Returns the checkpoints that alarms have named, and if the run goes on, those that one may yet name."""
        steps = [alarm.good_step for alarm in self.alarms]
        if goes_on and any(sign.name != "eval/accuracy" for sign in self._latest.values()):
            growing = (self._uneasy(trouble) for trouble in HEADLINES if not self._is_announced(trouble))
            steps += [self._good_step(sign) for signs in growing for sign in signs]
            steps += range(self._batch_step - self._lag, self._step + 1)  # too new to have been judged
        found = self.folder.checkpoints()
        return {each for step in steps if (each := _newest(found, step))}

    def describe(self, alarm: Alarm) -> str:
        """Words an alarm, with the command that goes on from the last good checkpoint."""
        finding = f"At step {alarm.step} this run {HEADLINES[alarm.sign.trouble]}: {alarm.sign.text}."
        advice, changes = self._remedy(alarm.sign.trouble)
        if (checkpoint := _newest(self.folder.checkpoints(), alarm.good_step)) is None:
            return one_line(
                f"{finding} {advice}No checkpoint is from before that. Start again with {' '.join(changes)}"
            )
        names = (f"{self.folder.path}-from-{step_of(checkpoint)}{f'-{n}' if n > 1 else ''}" for n in count(1))
        new = _short(next(name for name in names if not lexists(name)))
        if is_from_script(self.recipe):
            settings = ", ".join(change.removeprefix("training.") for change in changes)
            command = f"output_dir={new!r}, {settings} and train({_short(checkpoint)!r})"
        else:
            words = ["rl-dlm", "train", _short(self.folder.path / RECIPE), "--resume-from", _short(checkpoint)]
            with suppress(UserError):  # a report may find it damaged
                if (processes := read_progress(checkpoint)["processes"]) > 1:
                    words.append(f"--processes={processes}")
            value = new if re.fullmatch(r"[\w/.-]+", new) else json.dumps(new, ensure_ascii=False)  # it is read as YAML
            command = shlex.join([*words, f"training.output_dir={value}", *changes])
        return one_line(f"{finding} {advice}The last good checkpoint is {checkpoint.name}. Go on with: {command}")

    def _remedy(self, trouble: Trouble) -> tuple[str, list[str]]:
        """Returns any advice, and the overrides to try first."""
        sampling, training = self.recipe["sampling"], self.recipe["training"]
        if trouble == "collapse":
            return "", [f"training.learning_rate={training['learning_rate'] / 10:.3g}"]
        if trouble == "no gradient":
            advice = (
                "Read samples.jsonl: if all pass, use harder prompts; if all fail, a warm start or a partial reward. "
            )
            hotter = (
                [f"sampling.temperature={min(1, 2 * sampling['temperature']):g}"] if sampling["temperature"] < 1 else []
            )
            return advice, [*hotter, f"objective.group_size={2 * self.recipe['objective']['group_size']}"]
        if sampling["cache"] != self.recipe["estimator"]["cache"]:
            return "", ["sampling.cache=exact", "estimator.cache=exact"]
        plain = ["sampling.engine=builtin", "sampling.vllm={}", "sampling.compile=false"]
        plain += ["training.merge_for_rollouts=false"] if self.recipe.get("lora") else []
        return "If the gap stays, start again with model.dtype=float32. ", plain


def _short(path: str | Path) -> str:
    """Spells a path from the working folder, if it lies there and would not read as a flag."""
    return str(path) if (relative := relpath(path)).startswith(("..", "-", "~")) else relative
