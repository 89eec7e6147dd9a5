"""A stock transformers backbone, run as a masked diffusion model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_dlm.errors import UserError
from rl_dlm.models.attention import IMPLEMENTATION, Attend, Dense
from rl_dlm.models.spec import DiffusionSpec


class DiffusionLM(nn.Module):
    """The body and the head run apart, so that the head sees only the positions that are needed.

    `backbone` is a causal or masked LM, or a PEFT model around one. `source` is what saving needs to know.
    Only `logits`, `tokenizer` and the `nn.Module` methods are public; the rest serves this package.
    """

    def __init__(self, backbone: Any, tokenizer: Any, spec: DiffusionSpec, source: Any = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.tokenizer = tokenizer
        self.spec = spec
        self.source = source
        self.is_encoder = type(self._stock).__name__.endswith("ForMaskedLM")
        if not self.is_encoder:
            self._stock.set_attn_implementation(IMPLEMENTATION)

    @property
    def _stock(self) -> Any:
        return self.backbone.get_base_model() if hasattr(self.backbone, "get_base_model") else self.backbone

    @property
    def device(self) -> torch.device:
        return self._stock.get_input_embeddings().weight.device

    def logits(self, input_ids: Tensor) -> Tensor:
        """[batch, length] ids to [batch, length, vocab] logits, in which row i predicts token i."""
        hidden = self.padded_states(torch.as_tensor(input_ids, device=self.device))
        if self.spec.logit_shift:
            hidden = torch.cat([hidden[:, :1], hidden[:, :-1]], dim=1)
        return self._head(hidden)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.logits(input_ids)

    def padded_states(self, ids: Tensor, lengths: np.ndarray | None = None) -> Tensor:
        """Unshifted [batch, length, width] states of right-padded [batch, length] ids, with blocks counted from 0."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        real = None
        if lengths is not None and lengths.min() < ids.shape[1]:
            real = positions < torch.from_numpy(lengths).to(ids.device)[:, None]
        if self.is_encoder:
            return self._stock.base_model(input_ids=ids, attention_mask=real)[0]
        visible = None if real is None else real[:, None, :]
        if self.spec.block_causal:
            blocks = positions // self.spec.block_size
            earlier = (blocks[None, :] <= blocks[:, None])[None]
            visible = earlier if visible is None else earlier & visible
        return self._decode(ids, positions[None], Dense(visible))

    def packed_states(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Unshifted [tokens, width] states of [tokens] ids from any number of sequences, which `attend` keeps apart."""
        return self._decode(ids[None], positions[None], attend)[0]

    def _decode(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        # Given ids, some classes search them for padding, which waits for the device.
        embeddings = self._stock.get_input_embeddings()(ids)
        body = self._stock.base_model
        return body(inputs_embeds=embeddings, position_ids=positions, use_cache=False, attend=attend)[0]

    def _head(self, hidden: Tensor) -> Tensor:
        """[..., width] states to [..., vocab] logits."""
        if not self.is_encoder:
            return self._stock.get_output_embeddings()(hidden)
        # A masked LM's head is several layers, registered in the order in which they run.
        for layer in self._stock.children():
            if layer is not self._stock.base_model and not isinstance(layer, nn.CrossEntropyLoss):
                hidden = layer(hidden)
        return hidden

    def token_logits(self, hidden: Tensor) -> Tensor:
        """Float32 [tokens, vocab] logits with the mask token left out, as both sampling and scoring use them."""
        logits = self._head(hidden).float()
        logits[:, self.spec.mask_id] = -torch.inf
        return logits

    def switch_dropout_off(self) -> None:
        """`eval()` would also switch off activation checkpointing, which asks the layer itself."""
        for module in self._stock.modules():
            if module.training and not isinstance(module, GradientCheckpointingLayer):
                module.training = False

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        training = [module for module in self._stock.modules() if module.training]
        self.switch_dropout_off()
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def check_length(self, length: int) -> None:
        limit = self._stock.config.max_position_embeddings
        if length > limit:
            raise UserError(
                f"A prompt and its response take {length} positions, but the model has {limit}. "
                "Lower sampling.max_new_tokens or data.max_prompt_tokens."
            )
