"""Supervised training, which scores reference completions with the plans and the scorer of RL."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, ClassVar, cast

from torch import Tensor

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import Group
from rl_dlm.episodes.examples import Example
from rl_dlm.episodes.targets import Targets
from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.logs import of_task, task_metric
from rl_dlm.models.config import TINY
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.tiny import PIECE, tiny_model, tiny_tokenizer
from rl_dlm.objectives.inputs import Loss
from rl_dlm.objectives.section import ObjectiveSection
from rl_dlm.objectives.supervised import Item, SupervisedObjective
from rl_dlm.randomness import Key
from rl_dlm.recipe.config import Recipe
from rl_dlm.rewards.cells import Row, is_chat
from rl_dlm.rollout.sampler import make_sampler
from rl_dlm.training.algorithm import Algorithm, Notify, Step
from rl_dlm.training.data_order import DataOrder
from rl_dlm.training.runtime import Runtime
from rl_dlm.training.setup import Rows, Setup

TINY_POSITIONS = 64


def _tiny_for(recipe: Recipe, rows: Sequence[Row]) -> DiffusionLM:
    """Makes a new tiny model whose vocabulary and positions fit these rows."""
    if not all(isinstance(row[name], str) for row in rows for name in ("prompt", "completion")):
        raise UserError("The tiny model has no chat template. Use plain texts, and no data.system.")
    settings, sampling = recipe.model, recipe.sampling
    tokenizer = tiny_tokenizer(text for row in rows for text in (row["prompt"], row["completion"]))
    block_size = settings.block_size or sampling.block_size or 4
    longest = max(len(re.findall(PIECE, row["prompt"])) for row in rows) + sampling.max_new_tokens + block_size
    return tiny_model(
        tokenizer, recipe.training.seed, settings.attention or "block_causal", block_size, max(TINY_POSITIONS, longest)
    )


class Supervised(Algorithm):
    """Minimises a loss on what the rows say that the model should write. A subclass lays the rows out."""

    unit: ClassVar[str]
    """What a row holds, for messages."""

    def __init__(self, setup: Setup) -> None:
        recipe, backend = setup.recipe, setup.backend
        self.eval_scorer = Scorer(backend.policy, 1.0, recipe.training.positions_per_pass, backend.max_over_ranks)
        super().__init__(setup, self.eval_scorer)
        self.sampler = make_sampler(backend.policy, recipe.sampling)
        self.responses = Targets(self.sampler, setup.source).responses
        self.targets, self.tasks = self._fitting(setup.train_examples)
        self.held_out, self.held_out_tasks = self._fitting(setup.held_out, "held-out ")
        self.order, self._drawn = DataOrder(self.tasks, recipe), dict[Key, int]()

    def lay_out(self, example: Example) -> list[Any] | None:
        """Returns the targets that the example gives, as the sampler would write them, or None if one is too long."""
        raise NotImplementedError

    def count(self, targets: Iterable[Any]) -> int:
        """Returns what the summed loss of these targets is divided by."""
        raise NotImplementedError

    def eval_losses(self, items: Sequence[Any]) -> Mapping[str, Tensor]:
        """Returns the summed losses that an evaluation reports, by name."""
        raise NotImplementedError

    def step(self, step: int, notify: Notify) -> Step:
        self._drawn, counts = self.order.draw(self.order.batch_at(step)[0]), Counter[str | None]()
        for row in self._drawn.values():
            counts[self.tasks[row]] += self.count([self.targets[row]])
        items = ranks.shard([(self.targets[row], key) for key, row in self._drawn.items()])
        by_task = {task: count for task, count in counts.items() if task}
        metrics = self.update(items, counts.total(), by_task, step, notify)
        rows = Counter(filter(None, (self.tasks[row] for row in self._drawn.values())))
        return Step(metrics | {task_metric(task, "rows"): count for task, count in sorted(rows.items())})

    def task_of(self, item: tuple[Any, Key]) -> str | None:
        return self.tasks[self._drawn[item[1]]]

    def held_out_losses(self, sampled: Sequence[Group]) -> dict[str, float]:
        seed, size = self.recipe.training.seed, self.recipe.sampling.batch_size * ranks.world_size()
        totals, by_task = Counter[str](), dict[str, float]()
        for task in dict.fromkeys(self.held_out_tasks):
            targets = {index: each for index, each in enumerate(self.held_out) if self.held_out_tasks[index] == task}
            items, sums = [(target, (seed, 0, index)) for index, target in targets.items()], Counter[str]()
            for first in range(0, len(items), size):
                losses = self.backend.infer(partial(self.eval_losses, ranks.shard(items[first : first + size])))
                sums.update({name: loss.item() for name, loss in losses.items()})
            totals.update(summed := ranks.add_up(sums))
            if task:
                by_task |= of_task(task, {name: each / self.count(targets.values()) for name, each in summed.items()})
        return {name: total / self.count(self.held_out) for name, total in totals.items()} | by_task

    def _fitting(self, examples: Sequence[Example], split: str = "") -> tuple[list[Any], list[str | None]]:
        """Returns the examples' targets, and the task of each. One that is too long is refused, or its row dropped."""
        laid_out = list(map(self.lay_out, examples))
        limit = f"sampling.max_new_tokens ({self.recipe.sampling.max_new_tokens})"
        if any(is_chat(example.row.get("completion")) for example in examples):
            limit = (
                f"{limit}, or than data.max_prompt_tokens ({self.recipe.data.max_prompt_tokens}) before a later turn"
            )
        if not split and not any(laid_out):
            raise UserError(f"Every {self.unit} is longer than {limit}. Raise it.")
        if overlong := laid_out.count(None):
            count = f"{overlong:,} of {len(examples):,} {split}{self.unit}s are longer than {limit}"
            if self.recipe.data.overlong == "refuse":
                raise UserError(f"{count}. Raise it, or set data.overlong=drop.")
            ranks.warn(f"{count} and are dropped.")
        tasks = [example.task for example, targets in zip(examples, laid_out, strict=True) for _ in targets or ()]
        return [target for targets in laid_out for target in targets or ()], tasks


class FineTuning(Supervised):
    """Minimises the objective's loss a token on each row's `completion`."""

    dropout = True
    unit = "completion"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        section, config = cast(ObjectiveSection | None, self.recipe.objective), self.recipe.training
        if self.backend.max_over_ranks and section and not section.runs_sharded:
            raise UserError(f"ZeRO-3 cannot shard this {section.name} objective. Set training.deepspeed=zero2.")
        self.objective: SupervisedObjective = (resolve_name(section.objective) if section else SupervisedObjective)(
            self.backend.policy, section, self.recipe.estimator, config.seed, config.prompts_per_step, self.targets
        )
        self.backend.learning_rates = self.objective.learning_rates()

    @classmethod
    def prepare(cls, recipe: Recipe, rows: Rows, runtime: Runtime) -> None:
        for number, row in enumerate(rows.train, 1):
            if row.get("completion") is None:
                raise UserError(
                    f"Training row {number} has no `completion`. Its columns are: {', '.join(row)}. "
                    "Name the right one in data.columns, as {completion: NAME}."
                )
        if recipe.model.name == TINY:
            runtime.model = _tiny_for(recipe, rows.train).to(*runtime.placement())

    def lay_out(self, example: Example) -> list[Response] | None:
        return self.responses(example, "completion")

    def count(self, targets: Iterable[Response]) -> int:
        return sum(map(len, targets))

    def plans_of(self, item: Item) -> list[Plan]:
        return [self.objective.typical_plan(item)]

    def loss(self, items: Sequence[Item]) -> Loss:
        if self.recipe.objective is None:
            return Loss.summed(self.objective.plan_losses(items, self.scorer), {})
        return Loss(self.objective.loss(items, self.scorer), {})

    def eval_losses(self, items: Sequence[Item]) -> Mapping[str, Tensor]:
        return self.objective.eval_losses(items, self.eval_scorer)
