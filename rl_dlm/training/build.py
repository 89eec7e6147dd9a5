"""Chooses and builds the algorithm that a recipe asks for."""

from rl_dlm.objectives.vrpo_config import VrpoConfig
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.resolve import Verb
from rl_dlm.training.algorithm import Algorithm
from rl_dlm.training.preference import PreferenceTraining
from rl_dlm.training.rl.policy_gradient import PolicyGradient
from rl_dlm.training.rl.prefetch import PrefetchingPolicyGradient
from rl_dlm.training.runtime import Runtime
from rl_dlm.training.setup import Rows, set_up
from rl_dlm.training.supervised import FineTuning


def algorithm_class(recipe: Recipe, verb: Verb) -> type[PolicyGradient | FineTuning | PreferenceTraining]:
    if verb == "train":
        return PrefetchingPolicyGradient if recipe.training.batches_ahead else PolicyGradient
    return PreferenceTraining if isinstance(recipe.objective, VrpoConfig) else FineTuning


def build_algorithm(recipe: Recipe, verb: Verb, rows: Rows, runtime: Runtime) -> Algorithm:
    """Checks the inputs of a run, loads its model, and returns what makes its steps."""
    kind = algorithm_class(recipe, verb)
    kind.prepare(recipe, rows, runtime)
    return kind(set_up(recipe, verb, rows, runtime, kind.dropout))
