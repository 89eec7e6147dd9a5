"""The supervised trainer: the same plans and scorer, on reference completions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rl_dlm.episodes import Example, Row
from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.randomness import Key
from rl_dlm.rollout.sampler import Sampler
from rl_dlm.training import policy as policies
from rl_dlm.training import ranks
from rl_dlm.training.base import DiffusionTrainer
from rl_dlm.training.config import SupervisedConfig, TrainerConfig


def _target_text(row: Row) -> str | None:
    completion = row.get("completion")
    if isinstance(completion, list):  # a chat's reply
        return "".join(message["content"] for message in completion)
    return None if completion is None else str(completion)


class SupervisedTrainer(DiffusionTrainer):
    """Minimises the estimator's negative log-likelihood a token."""

    def __init__(
        self,
        model: policies.ModelSource,
        rewards: Sequence[Any],
        config: SupervisedConfig,
        train_rows: Iterable[Row],
        eval_rows: Iterable[Row] | None = None,
        lora: policies.Lora = None,
    ) -> None:
        super().__init__(model, rewards, config, train_rows, eval_rows, lora)
        self._sampler = Sampler(self.policy, config.sampling)
        responses = self._responses(self._train_examples)
        limit = config.sampling.max_new_tokens
        if not any(responses):
            raise UserError(f"Every completion is longer than sampling.max_new_tokens ({limit}). Raise it.")
        if dropped := sum(response is None for response in responses):
            count = f"{dropped:,} of {len(responses):,} completions are longer than sampling.max_new_tokens ({limit})"
            if config.overlong == "refuse":
                raise UserError(f"{count}. Raise it, or set data.overlong=drop.")
            self._warn(f"{count} and are dropped.")
        self._train_examples = [example for example, kept in zip(self._train_examples, responses, strict=True) if kept]
        self._train_responses = [response for response in responses if response]
        self._eval_responses = [response for response in self._responses(self._eval_examples) if response]

    def _check_rows(self, config: TrainerConfig, train_rows: list[Row], eval_rows: list[Row]) -> None:
        super()._check_rows(config, train_rows, eval_rows)
        for number, row in enumerate(train_rows, 1):
            if _target_text(row) is None:
                raise UserError(
                    f"Training row {number} has no `completion`. Its columns are: {', '.join(row)}. "
                    "Name the right one in data.columns, as {completion: NAME}."
                )

    def _responses(self, examples: Sequence[Example]) -> list[Response | None]:
        """Each completion as the sampler should write it: stop tokens fill its last block. None if it cannot fit."""
        spec, size, sampling = self.policy.spec, self._sampler.block_size, self._config.sampling
        responses: list[Response | None] = []
        for row, prompt in examples:
            text = _target_text(row)
            ids = None if text is None else self.policy.tokenizer.encode(text, add_special_tokens=False)
            if ids is not None and spec.mask_id in ids:
                raise UserError(f"A completion holds the mask token: {text!r:.200}. Choose another model.mask_token.")
            if ids is None or len(ids) > sampling.max_new_tokens:
                responses.append(None)
                continue
            canvas_end = self._sampler.canvas_end(len(prompt))
            end = spec.block_end(len(prompt), size, len(prompt) + len(ids)) if sampling.stop_at_eos else canvas_end
            tokens = prompt + ids + [spec.stop_ids[0]] * (min(end, canvas_end) - len(prompt) - len(ids))
            responses.append(Response(spec, np.array(tokens), len(prompt), size, canvas_end))
        return responses

    def _plans(self, responses: Sequence[Response], keys: Sequence[Key]) -> list[Plan]:
        own = zip(ranks.share(responses), ranks.share(keys), strict=True)
        return [plan for response, key in own for plan in plan_group(self._config.estimator, [response], key)]

    def _begin_step(self, step: int) -> list[Plan]:
        indices, keys = zip(*self._batch(step), strict=True)
        responses = [self._train_responses[index] for index in indices]
        self._tokens = sum(map(len, responses))
        return self._plans(responses, keys)

    def _piece_loss(self, plans: Sequence[Plan]) -> Tensor:
        return -self._scorer(self.policy, dropout=True)(plans).total().sum() / self._tokens

    def _eval_metrics(self) -> Mapping[str, float]:
        metrics = dict(super()._eval_metrics())
        if responses := self._eval_responses:
            plans = self._plans(responses, self._eval_keys()[: len(responses)])
            total = self._infer(lambda: self._scorer(self.policy)(plans).total().sum().item())
            metrics["loss"] = -sum(ranks.gather(total)) / sum(map(len, responses))
        return metrics
