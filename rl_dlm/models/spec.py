"""Defines `DiffusionSpec`, the settings that make a backbone a masked diffusion model."""

from typing import Literal

from pydantic import PositiveInt

from rl_dlm.section import Section

Attention = Literal["bidirectional", "block_causal", "causal_prefix"]
"""Under `causal_prefix`, a block sees itself and the text before it, and that text is encoded token by token."""
BlockOrigin = Literal["sequence_start", "prompt_end"]
# By stock model type, the classes that our vLLM plugin registers.
VLLM_ARCHITECTURES = {kind.lower(): f"RlDlm{kind}ForBlockDiffusion" for kind in ("Llama", "Qwen2", "Qwen3")}


class DiffusionSpec(Section):
    """A model's attention pattern, blocks, logit shift and special tokens."""

    attention: Attention
    block_size: PositiveInt | None
    """The block size of block-causal attention; for a bidirectional model, only the sampler's default."""
    block_origin: BlockOrigin
    """Where blocks are counted from. Always `prompt_end` for a bidirectional model."""
    logit_shift: bool
    """Whether the output at position i - 1 predicts token i."""
    mask_id: int | None
    """None for a model that denoises uniform noise, and for a causal LM that only teaches."""
    stop_ids: tuple[int, ...]
    """The tokens that stop a reply. The first one ends a supervised target."""
    first_token_from_prefix: bool = False
    """Whether a block's first token is drawn from the finished text before it, in a step of its own."""
    noise_tokens: PositiveInt | None = None
    """Without a mask token, how many ids the noise is drawn from."""

    @property
    def block_causal(self) -> bool:
        """Whether a block sees no later one, so that finished blocks can be cached exactly."""
        return self.attention != "bidirectional"

    @property
    def is_causal(self) -> bool:
        """Whether it is an ordinary causal LM, which predicts each token from all that precede it."""
        return self.attention == "block_causal" and self.block_size == 1 and self.logit_shift

    @property
    def causal_prefix(self) -> bool:
        return self.attention == "causal_prefix"

    @property
    def reveals_first_token_first(self) -> bool:
        """Whether a block's first token is predicted from the text before the block, and so is revealed first."""
        return self.first_token_from_prefix or (self.block_causal and self.logit_shift)

    def origin(self, prompt_length: int) -> int:
        """Returns the position from which blocks are counted."""
        return prompt_length if self.block_origin == "prompt_end" else 0

    def first_block_start(self, prompt_length: int, block_size: int) -> int:
        """Returns the start of the block that holds the first response token. It may lie inside the prompt."""
        return prompt_length - (prompt_length - self.origin(prompt_length)) % block_size

    def reusable_length(self, common: int, prompt_lengths: tuple[int, int], block_size: int) -> int:
        """Counts how many of the `common` first tokens of two block-causal texts have the same keys in both."""
        if self.causal_prefix:
            return common
        first, second = map(self.origin, prompt_lengths)
        return 0 if (second - first) % block_size else max(0, common - (common - first) % block_size)

    def block_end(self, prompt_length: int, block_size: int, position: int) -> int:
        """Returns the first position after the block that holds `position`."""
        return position + 1 + (self.origin(prompt_length) - position - 1) % block_size
