"""What a method gives the core: recipe sections that build its sampler, scorer and objectives.

A recipe is checked before torch is imported, so a section imports what it builds only when it is asked for it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from rl_dlm.section import Section

if TYPE_CHECKING:
    from rl_dlm.estimators.config import EstimatorConfig
    from rl_dlm.estimators.scorer import Scorer
    from rl_dlm.objectives.supervised import SupervisedObjective
    from rl_dlm.rollout.sampler import Sampler


class SamplerSection(Section):
    """A section inside `sampling`. A recipe that has it samples with the method's sampler."""

    unused_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `sampling` that this sampler has no use for. Setting one is refused."""
    draws_noise: ClassVar[bool] = False
    """Whether a prompt's samples differ even at temperature 0."""
    runs_sharded: ClassVar[bool] = False
    """Whether the sampler can run while ZeRO-3 keeps the weights sharded."""
    needs_mask: ClassVar[bool] = True
    """False for the sampler of models that have no mask token. It is their default, and suits no other model."""

    def sampler_class(self) -> "type[Sampler]":
        raise NotImplementedError

    def scorer(self, default: "Scorer") -> "Scorer":
        """Returns the scorer for this sampler's rollouts, with the model and settings of the `default` one."""
        return default

    def check_rl(self, estimator: "EstimatorConfig") -> None:
        """Raises a ValueError if RL cannot score this sampler's rollouts with this estimator."""


class ObjectiveSection(Section):
    """An `objective` section for `sft`. A subclass makes `name` a literal, with that as its default."""

    name: str
    uses_estimator: ClassVar[bool] = False
    """Whether the recipe's `estimator` draws its masks."""
    trains_backbone: ClassVar[bool] = True
    needs_mask: ClassVar[bool] = True
    """As for a sampler."""

    @property
    def runs_sharded(self) -> bool:
        """Whether the objective can be trained under ZeRO-3."""
        return True

    def objective_class(self) -> "type[SupervisedObjective]":
        raise NotImplementedError


@dataclass(frozen=True)
class Method:
    samplers: Mapping[str, type[SamplerSection]] = field(default_factory=dict)
    """By their key in `sampling`."""
    objectives: tuple[type[ObjectiveSection], ...] = ()
    model_keys: tuple[str, ...] = ()
    """The dotted recipe keys that name a model. A folder given there counts from the recipe's own."""
    estimators_without_mask: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """What built-in estimators, by name, are for a model that has no mask token."""
