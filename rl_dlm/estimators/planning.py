"""Runs an estimator on responses, to make their plans."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rl_dlm.errors import UserError
from rl_dlm.estimators.config import ESTIMATORS, PAIR_OPTIONS, EstimatorConfig
from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.randomness import Key, generator, in_turn


def _pool_uncertainty(group: Sequence[Response]) -> list[Response]:
    """Gives each response the group's mean uncertainty, since masks that follow it could not be shared otherwise."""
    uncertainties = [each.uncertainty[each.prompt_length :] for each in group if each.uncertainty is not None]
    if not uncertainties:
        return list(group)
    pooled = np.zeros(max(map(len, uncertainties)))
    for uncertainty in uncertainties:
        pooled[: len(uncertainty)] += uncertainty / len(uncertainties)
    return [replace(each, uncertainty=np.pad(pooled[: len(each)], (each.prompt_length, 0))) for each in group]


def _check(name: str, response: Response, views: object) -> None:
    """Refuses a user's invalid views. One that scores a token that it can see would train the model to copy."""
    if not isinstance(views, list) or not all(isinstance(view, View) for view in views):
        raise UserError(f"The estimator {name} must return a list of views, each made by response.view(...).")
    for view in views:
        hidden = np.flatnonzero(view.ids == response.spec.mask_id) + view.start
        if not np.isin(view.scored, np.intersect1d(hidden, response.positions)).all():
            raise UserError(f"The estimator {name} scores a position that is not a masked response token.")
        if not np.isfinite(view.weights).all():
            raise UserError(f"The estimator {name} gives a weight that is not finite.")
        if response.scores_single_blocks and (
            view.start < response.prompt_length or len(view.ids) > response.block_size
        ):
            raise UserError(
                f"The estimator {name} masks beyond one block in a view, which neither an approximate cache nor "
                "causal_prefix attention can score. Make a view for each of response.blocks, or sample with no cache."
            )


def function_for(config: EstimatorConfig, spec: DiffusionSpec) -> Callable[..., list[View]]:
    """Returns the estimator with its options, as it is defined for this model. Refuses one that is not."""
    if spec.mask_id is not None:
        if spec.causal_prefix and not config.estimator.blockwise:
            raise UserError(
                f"{config.name} masks beyond one block, but under causal_prefix attention only the open block is "
                "noisy. Use full_block, random_block or trajectory."
            )
        return partial(config.estimator.function, **config.resolved_options)
    if (function := config.estimator.for_uniform_noise) is None:
        known = " and ".join(name for name, each in ESTIMATORS.items() if each.for_uniform_noise)
        raise UserError(f"This model has no mask token, so its estimators are {known}, and not {config.name}.")
    taken = config.options.keys() & inspect.signature(function).parameters.keys()
    # RL's default is filled in before the model is known, so what it says of masks is no mistake of the user's.
    if refused := sorted(
        key for key in config.options.keys() - taken if config.options[key] not in (PAIR_OPTIONS.get(key), False)
    ):
        raise UserError(f"estimator.options.{refused[0]} is about masks, and this model has no mask token. Remove it.")
    return partial(function, **{key: config.resolved_options[key] for key in taken})


def plan_group(config: EstimatorConfig, group: Sequence[Response], key: Key, turn: int = 0) -> list[Plan]:
    """Makes a plan for each response of one group in one turn, with masks from the random streams of `key`."""
    if not group:
        return []
    function = function_for(config, group[0].spec)
    group = [replace(each, cache=config.cache, any_order=each.any_order or config.any_order) for each in group]
    plans = []
    for sample, response in enumerate(_pool_uncertainty(group) if config.shared else group):
        rng = generator(
            "shared masks" if config.shared else "masks", key, in_turn(0 if config.shared else sample, turn)
        )
        views = function(response, rng) if len(response) else []
        if config.name not in ESTIMATORS:
            _check(config.name, response, views)
        if config.cache != "exact":  # neighbouring views of a block share its refresh pass
            views = sorted(views, key=lambda view: view.start)
        if response.spec.noise_tokens and not config.estimator.replays:
            response = replace(response, method_state={})  # no view reads the record, which would bloat a checkpoint
        plans.append(Plan(response, views))
    return plans
