"""The recipe section of a sampler, which says how to build it and which settings it can honour."""

from typing import ClassVar

from rl_dlm.section import Section
from rl_dlm.user_functions import Choice


class SamplerSection(Section):
    """Describes a sampler to the rest of the package, so that no other code needs to know which one it has.

    A recipe is checked before torch is imported, so a section names its classes by `module:name`.
    """

    sampler: ClassVar[str] = "rl_dlm.rollout.block_sampler:BlockSampler"
    scorer: ClassVar[str] = "rl_dlm.estimators.scorer:Scorer"
    unused_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `sampling` that this sampler has no use for. Setting one is refused."""
    is_remote: ClassVar[bool] = False
    """Whether a server samples, from a copy of the weights."""
    runs_sharded: ClassVar[bool] = True
    """Whether the sampler can run while ZeRO-3 keeps the weights sharded."""
    draws_noise: ClassVar[bool] = False
    """Whether a prompt's samples differ even at temperature 0."""
    takes_turns: ClassVar[bool] = True
    """Whether the sampler can write the turns of an episode."""
    needs_mask: ClassVar[bool] = True
    """False for the sampler of models that have no mask token. It is their default, and suits no other model."""

    @property
    def retry_seconds(self) -> float:
        """The longest that the sampler may keep its rank from the others while it recovers from failures."""
        return 0.0

    @property
    def scores_plain_views(self) -> bool:
        """Whether its rollouts are scored from masked tokens alone, as a teacher and credit by token need."""
        return self.scorer == SamplerSection.scorer

    def check_order(self, order: Choice) -> None:
        """Raises a ValueError if this sampler lacks the unmasking order."""

    def check_rl(self, estimator: str) -> None:
        """Raises a ValueError if RL cannot score this sampler's rollouts with the estimator that has this label."""
