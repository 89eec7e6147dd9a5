"""DiffusionGemma's text network as one stack of Gemma 4's layers.

transformers' own class has an encoder and a decoder over tied tensors. peft would give each its own adapter, and
merge both into the one tensor. Here one stack runs the clean text and the canvases, so one adapter serves both.
"""

from typing import Any

from torch import Tensor, nn
from transformers import Gemma4ForCausalLM
from transformers.activations import ACT2FN


class SelfConditioning(nn.Module):
    """Makes a canvas's inputs from its embeddings and the previous step's mean embeddings, both [..., width]."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner, self.eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        self.pre_norm, self.activation = nn.RMSNorm(width, self.eps), ACT2FN[config.hidden_activation]
        self.gate_proj, self.up_proj = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, embeddings: Tensor, signal: Tensor) -> Tensor:
        signal = self.pre_norm(signal)
        mixed = embeddings + self.down_proj(self.activation(self.gate_proj(signal)) * self.up_proj(signal))
        return nn.functional.rms_norm(mixed.float(), mixed.shape[-1:], eps=self.eps).to(embeddings.dtype)


class DiffusionGemmaText(Gemma4ForCausalLM):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model.self_conditioning = SelfConditioning(config)
        self.post_init()

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """transformers decides this by searching the class's own file, so a subclass would loop over its experts."""
        return True
