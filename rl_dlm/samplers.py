"""The sampler that a `sampling` section names."""

from collections.abc import Callable, Sequence

from rl_dlm.continuous.latent_sampler import LatentSampler
from rl_dlm.continuous.sde import SdeSampler
from rl_dlm.errors import UserError
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.config import SamplingConfig
from rl_dlm.rollout.multi_block import MultiBlockSampler
from rl_dlm.rollout.prompts import Prompt, encode_prompts
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Sampler
from rl_dlm.rollout.vllm_engine import VllmSampler


def make_sampler(
    model: DiffusionLM, config: SamplingConfig, most: Callable[[int], int] = int, groups: bool = False
) -> Sampler:
    """`groups` says that a prompt's samples will be compared with each other, so they must share what is not scored."""
    if config.engine == "vllm":
        return VllmSampler(model, config)
    if config.latent:
        return LatentSampler(model, config, most, shared=groups)
    kind = MultiBlockSampler if config.multi_block else SdeSampler if config.sde else Sampler
    return kind(model, config, most)


def generate(
    model: DiffusionLM, prompts: Sequence[Prompt], config: SamplingConfig | None = None, samples: int = 1, seed: int = 0
) -> list[Rollout]:
    """`samples` rollouts for each prompt (a string, a chat or a list of ids), flat and prompt-major."""
    if samples < 1:
        raise UserError(f"samples is {samples}. Ask for at least 1.")
    prompt_ids = encode_prompts(model.tokenizer, prompts)
    keys = [(seed, 0, index) for index in range(len(prompt_ids))]
    return make_sampler(model, config or SamplingConfig()).sample(prompt_ids, keys, samples)
