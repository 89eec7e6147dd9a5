"""Builds the sampler and the scorer that a `sampling` section asks for."""

from collections.abc import Callable, Sequence

from rl_dlm.errors import UserError
from rl_dlm.estimators.scorer import DEFAULT_POSITIONS_PER_PASS, Scorer
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rollout.block_sampler import BlockSampler
from rl_dlm.rollout.config import SamplingConfig, sampling_for
from rl_dlm.rollout.prompts import Prompt, encode_prompts
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Sampler
from rl_dlm.rollout.vllm.client import VllmSampler

ENGINES: dict[str, type[Sampler]] = {"builtin": BlockSampler, "vllm": VllmSampler}


def make_sampler(
    model: DiffusionLM,
    config: SamplingConfig,
    max_over_ranks: Callable[[int], int] | None = None,
    grouped: bool = False,
) -> Sampler:
    config = sampling_for(model.spec, config)
    if max_over_ranks and config.method and not config.method.runs_sharded:
        raise UserError(
            "This model's sampler needs the whole model on each device. Remove training.gather_for_rollouts."
        )
    sampler_class = config.method.sampler_class() if config.method else ENGINES[config.engine]
    return sampler_class(model, config, max_over_ranks, grouped)


def make_scorer(
    model: DiffusionLM,
    config: SamplingConfig,
    positions_per_pass: int = DEFAULT_POSITIONS_PER_PASS,
    max_over_ranks: Callable[[int], int] | None = None,
) -> Scorer:
    """Builds the scorer for rollouts that were sampled with `config`."""
    config = sampling_for(model.spec, config)
    scorer = Scorer(model, config.temperature, positions_per_pass, max_over_ranks)
    return config.method.scorer(scorer) if config.method else scorer


def generate(
    model: DiffusionLM, prompts: Sequence[Prompt], config: SamplingConfig | None = None, samples: int = 1, seed: int = 0
) -> list[Rollout]:
    """Draws `samples` rollouts for each prompt (a string, a chat or a list of ids). They are prompt-major."""
    if samples < 1:
        raise UserError(f"samples is {samples}. Ask for at least 1.")
    prompt_ids = encode_prompts(model.tokenizer, prompts)
    keys = [(seed, 0, index) for index in range(len(prompt_ids))]
    return make_sampler(model, config or SamplingConfig()).sample(prompt_ids, keys, samples)
