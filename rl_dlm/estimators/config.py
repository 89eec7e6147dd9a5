"""The recipe's `estimator` section, and the table of built-in estimators."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, model_validator

from rl_dlm.errors import UserError
from rl_dlm.estimators import block, published, trajectory, uniform
from rl_dlm.estimators.plan import View
from rl_dlm.rollout.config import BaseSamplingConfig
from rl_dlm.rollout.rollout import Cache
from rl_dlm.secrets import hide
from rl_dlm.section import Section, validated
from rl_dlm.user_functions import call, check_choice, function_of, options_model, resolve_options

BLOCK_ELBO, NO_LIKELIHOOD = "block ELBO", "no likelihood"
PAIR_OPTIONS = {"views": 2, "mirrored": True, "focus": 0.4}
"""The options of `full_block` in an RL run that names no estimator. They have the least variance for their cost."""


class Estimator(NamedTuple):
    function: Callable[..., list[View]]
    quantity: str
    """What its expectation is."""
    blockwise: bool = True
    """Whether each view is of one block with clean text before it, as a view through a cache must be."""
    per_token: bool = False
    """Whether it is known to give each token a log-probability. An ELBO only estimates their sum."""
    replays: bool = False
    """Whether its views are steps that the sampler recorded."""
    for_uniform_noise: Callable[..., list[View]] | None = None
    """The function that takes its place for a model that has no mask token, if there is one."""


ESTIMATORS = {
    "full_block": Estimator(block.full_block, BLOCK_ELBO, for_uniform_noise=uniform.denoising_surrogate),
    "random_block": Estimator(block.random_block, BLOCK_ELBO),
    "exact": Estimator(block.exact, BLOCK_ELBO),
    "sequence": Estimator(published.sequence, "sequence ELBO", blockwise=False),
    "quadrature": Estimator(published.quadrature, "sequence ELBO, by quadrature", blockwise=False),
    "mean_field": Estimator(published.mean_field, "mean field", blockwise=False, per_token=True),
    "coupled": Estimator(published.coupled, "coupled score", blockwise=False, per_token=True),
    "spg_block": Estimator(published.spg_block, "SPG's score", blockwise=False),
    "trajectory": Estimator(
        trajectory.trajectory, "trajectory", per_token=True, replays=True, for_uniform_noise=uniform.trajectory
    ),
    "high_entropy": Estimator(trajectory.high_entropy, "part of the trajectory", per_token=True, replays=True),
    "fallbacks": Estimator(trajectory.fallbacks, "part of the trajectory", per_token=True, replays=True),
    "all_masked": Estimator(trajectory.all_masked, NO_LIKELIHOOD, replays=True),
}


@cache
def _find(name: str) -> tuple[Estimator, type[BaseModel]]:
    """Returns the estimator, and a model of its options: the parameters after `response` and `rng`."""
    if check_choice("estimator", name, ESTIMATORS) in ESTIMATORS:
        return ESTIMATORS[name], options_model(ESTIMATORS[name].function, 2)
    if len(inspect.signature(function := function_of(name)).parameters) < 2:
        raise ValueError(f"{name} must take (response, rng) and return a list of views")
    return Estimator(partial(call, "estimator", name), "the user's own"), options_model(function, 2)


class EstimatorConfig(Section):
    name: str = "full_block"
    """A built-in estimator, `file.py:name` or `package.module:name`. Without it, RL takes a shared mirrored pair."""
    shared: bool = False
    """Whether a group's completions draw the same masks, so that their noise cancels under the advantages."""
    cache: Cache = "exact"
    """The cache to score through. In RL it is by default the sampler's, which makes the cached sampler the policy."""
    any_order: bool = False
    """Let the block ELBO take orders in which a block's first token comes later, also if the sampler takes none."""
    options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        options = self.resolved_options
        if self.name == "full_block" and options["mirrored"] and options["views"] % 2:
            raise ValueError("mirrored views come in pairs: set options.views to 2, or another even number")
        if self.shared and (self.name == "exact" or self.estimator.replays):
            raise ValueError(f"{self.name} draws no masks, so there are none to share: remove `shared`")
        if self.name == "trajectory" and options["most_uncertain"] and options["steps"] is None:
            raise ValueError("most_uncertain chooses among a block's steps: set options.steps too, or remove it")
        if self.name == "trajectory" and options["by_entropy"] and (not options["steps"] or options["most_uncertain"]):
            raise ValueError("by_entropy draws some of a block's steps: set options.steps, and not most_uncertain")
        if self.any_order and self.estimator.quantity != BLOCK_ELBO:
            raise ValueError(f"any_order is about the block ELBO, which {self.name} does not estimate: remove it")
        if self.cache != "exact" and not self.estimator.blockwise:
            raise ValueError(
                f"{self.name} masks beyond one block, which the {self.cache} cache cannot score. Set "
                "sampling.cache=exact, or use full_block, random_block or trajectory"
            )
        return self

    def for_rl(self, sampler_cache: Cache, distills: bool = False) -> "EstimatorConfig":
        """Fills in what RL implies: the sampler's cache, and if no estimator is named, the objective's default."""
        given = {key: getattr(self, key) for key in self.model_fields_set}
        settings: dict[str, Any] = {"cache": sampler_cache} | given
        if "name" not in given and distills:
            settings["name"] = "all_masked"
        elif "name" not in given:
            pair = PAIR_OPTIONS | {"mirrored": "views" not in self.options or self.resolved_options["views"] % 2 == 0}
            settings = {"shared": True} | settings | {"options": pair | self.options}
        return validated(EstimatorConfig, settings, "estimator: ")

    def check_sampling(self, sampling: BaseSamplingConfig) -> None:
        """Raises an error if this estimator cannot score what was sampled with these settings."""
        if self.cache not in ("exact", sampling.cache):
            raise UserError(
                f"estimator.cache is {self.cache}, but sampling.cache is {sampling.cache}, so rollouts would be "
                f"scored through a cache that did not draw them. Set estimator.cache={sampling.cache}"
            )
        if self.name == "fallbacks" and (sampling.threshold is None or sampling.section.is_remote):
            raise UserError("the fallbacks estimator needs a sampling.threshold, and the built-in engine")

    @property
    def estimator(self) -> Estimator:
        return _find(self.name)[0]

    @property
    def resolved_options(self) -> dict[str, Any]:
        return resolve_options(self.name, _find(self.name)[1], self.options)

    @property
    def needs_rollouts(self) -> bool:
        return self.estimator.replays or (self.name == "full_block" and self.resolved_options["focus"] > 0)

    @property
    def label(self) -> str:
        """The name, with a suffix for each setting that is not the default."""
        fields = _find(self.name)[1].model_fields
        changed = [
            (key, value)
            for key, value in self.resolved_options.items()
            if key not in fields or value != fields[key].default
        ]
        suffixes = [key if value is True else f"{key}{value}" for key, value in changed]
        suffixes += [key for key in ("shared", "any_order") if getattr(self, key)]
        return hide("_".join([self.name, *suffixes, *([] if self.cache == "exact" else [self.cache])]))
