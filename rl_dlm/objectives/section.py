"""The base of the recipe's `objective` sections for supervised training."""

from typing import ClassVar

from rl_dlm.section import Section


class ObjectiveSection(Section):
    """Describes an objective of `sft`. A subclass makes `name` a literal, with that as its default."""

    name: str
    objective: ClassVar[str]
    """Its `SupervisedObjective`, as `module:name`, since a recipe is checked before torch is imported."""
    added_keys: ClassVar[dict[str, object]] = {}
    """The keys that an older recipe lacks, with what its run did without them."""
    model_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that name a model. A folder given there counts from the recipe's own."""
    uses_estimator: ClassVar[bool] = False
    """Whether the recipe's `estimator` draws its masks."""
    trains_backbone: ClassVar[bool] = True
    needs_reference: ClassVar[bool] = False
    needs_mask: ClassVar[bool] = True
    """False for the objective of models that have no mask token. It is their default, and suits no other model."""

    @property
    def runs_sharded(self) -> bool:
        """Whether the objective can be trained under ZeRO-3."""
        return True
