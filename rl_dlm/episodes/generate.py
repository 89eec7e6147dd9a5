"""Samples completions for prompts, outside any run."""

from collections.abc import Sequence

from rl_dlm.errors import UserError
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.rollout.prompts import Prompt, encode_prompts
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import make_sampler


def generate(
    model: DiffusionLM, prompts: Sequence[Prompt], config: SamplingConfig | None = None, samples: int = 1, seed: int = 0
) -> list[Rollout]:
    """Draws `samples` rollouts for each prompt (a string, a chat or a list of ids). They are prompt-major."""
    if samples < 1:
        raise UserError(f"samples is {samples}. Ask for at least 1.")
    prompt_ids = encode_prompts(model.tokenizer, prompts)
    keys = [(seed, 0, index) for index in range(len(prompt_ids))]
    return make_sampler(model, config or SamplingConfig()).sample(prompt_ids, keys, samples)
