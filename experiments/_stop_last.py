"""An unmasking order that keeps texts long, as LLaDA's sampler does when it suppresses EOS."""

from functools import cache

from torch import Tensor
from transformers import AutoTokenizer

from rl_dlm.recipe.load import load_recipe
from rl_dlm.rollout.custom_order import Step


@cache
def _stop_id() -> int:
    return AutoTokenizer.from_pretrained(load_recipe("modernbert-questions").model.name).sep_token_id


def order(step: Step) -> Tensor:
    """Reveals positions at random, but those that drew the stop token last."""
    return step.noise - (step.tokens == _stop_id()).float()
