"""The shapes of the published models, and models of those shapes with random weights, for benchmarks."""

import torch
from transformers import AutoModelForCausalLM

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.backbone import stock_config
from rl_dlm.models.checkpoints.families import Config
from rl_dlm.models.checkpoints.load import choose_device, choose_dtype
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.spec import DiffusionSpec

SHAPES: dict[str, tuple[Config, DiffusionSpec]] = {
    "LLaDA-8B": (
        {
            "model_type": "llama",
            "vocab_size": 126464,
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 32,
            "max_position_embeddings": 4096,
            "rope_theta": 5e5,
            "rms_norm_eps": 1e-5,
        },
        DiffusionSpec(
            attention="bidirectional",
            block_size=None,
            block_origin="prompt_end",
            logit_shift=False,
            mask_id=126336,
            stop_ids=(126348, 126081),
        ),
    ),
    "SDAR-8B": (
        {
            "model_type": "qwen3",
            "vocab_size": 151936,
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "num_hidden_layers": 36,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 32768,
            "rope_theta": 1e6,
        },
        DiffusionSpec(
            attention="block_causal",
            block_size=4,
            block_origin="sequence_start",
            logit_shift=False,
            mask_id=151669,
            stop_ids=(151645, 151643),
        ),
    ),
}
_sdar_config, _sdar_spec = SHAPES["SDAR-8B"]
SHAPES["SDAR-4B"] = ({**_sdar_config, "hidden_size": 2560, "intermediate_size": 9728}, _sdar_spec)
_larger = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 40, "num_attention_heads": 40}
# A causal LM, which the dry run sizes as SDAR's teacher.
SHAPES["Qwen3-14B"] = (
    {**_sdar_config, **_larger},
    _sdar_spec.model_copy(update={"block_size": 1, "logit_shift": True}),
)


def random_model(
    shape: str,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device | None = None,
    layers: int | None = None,
    sizes: Config | None = None,
) -> DiffusionLM:
    """Builds one of `SHAPES` with random weights, optionally cut down. It has no tokenizer, so takes ids."""
    if shape not in SHAPES:
        raise UserError(f"There is no shape {shape!r}. Choose from {', '.join(SHAPES)}.")
    config, spec = SHAPES[shape]
    if layers is not None:
        if layers < 1:
            raise UserError(f"A model needs at least one layer, not {layers}.")
        config = {**config, "num_hidden_layers": layers}
    device, stock = choose_device(device), stock_config({**config, **(sizes or {})})
    with device:
        backbone = AutoModelForCausalLM.from_config(stock, dtype=choose_dtype(dtype, device))
    return DiffusionLM(backbone, None, spec).eval()
