"""The tables of the methods' recipe sections. A new method takes a folder beside this file, and its entries here."""

from rl_dlm.methods.crocodil.config import AutoencoderConfig, LatentConfig, PriorConfig
from rl_dlm.methods.dsl.config import DslConfig, ReplacementConfig, SdeConfig
from rl_dlm.methods.multi_block.config import MultiBlockConfig, MultiTFConfig
from rl_dlm.methods.uniform.config import DenoisingConfig, UniformSampling
from rl_dlm.objectives.section import ObjectiveSection
from rl_dlm.rollout.section import SamplerSection

SAMPLERS: dict[str, type[SamplerSection]] = {
    "multi_block": MultiBlockConfig,
    "sde": SdeConfig,
    "latent": LatentConfig,
    "uniform": UniformSampling,
}
"""The samplers, by their key in `sampling`."""
OBJECTIVES: list[type[ObjectiveSection]] = [
    MultiTFConfig,
    DslConfig,
    ReplacementConfig,
    AutoencoderConfig,
    PriorConfig,
    DenoisingConfig,
]
