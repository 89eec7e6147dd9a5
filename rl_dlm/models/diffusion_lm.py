"""A stock transformers backbone, run as a masked diffusion model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_dlm.errors import UserError
from rl_dlm.models.attention import IMPLEMENTATION, Attend, ByWindow, Dense
from rl_dlm.models.extra_weights import ExtraWeights, StoredExtraWeights
from rl_dlm.models.last_mlp import accept_needed
from rl_dlm.models.lean.body import LEAN_TYPES, LeanBody
from rl_dlm.models.lean.frozen import Dtypes
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.models.transfers import upload


@contextmanager
def _out_of_training_mode(modules: list[nn.Module]) -> Iterator[None]:
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module in modules:
            module.training = True


class DiffusionLM(nn.Module):
    """A masked diffusion language model. Its body and head run apart, so the head sees only the positions it needs.

    `backbone` is a causal or masked LM, or a PEFT model around one. `source` is what saving needs to know.
    Only `logits`, `tokenizer` and the `nn.Module` methods are public; the rest serves this package.
    """

    def __init__(self, backbone: Any, tokenizer: Any, spec: DiffusionSpec, source: Any = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.tokenizer = tokenizer
        self.spec = spec
        self.source = source
        # In a list, so that it is no submodule.
        self._extra_weights: list[ExtraWeights | StoredExtraWeights | None] = [None]
        self.is_encoder = type(self._stock).__name__.endswith("ForMaskedLM")
        if not self.is_encoder:
            self._stock.set_attn_implementation(IMPLEMENTATION)
            self._last_mlp = [accept_needed(self._stock)]  # in a list, as above
        self._lean = LeanBody(self._stock.base_model) if self._stock.config.model_type in LEAN_TYPES else None

    @property
    def _stock(self) -> Any:
        return self.backbone.get_base_model() if hasattr(self.backbone, "get_base_model") else self.backbone

    @property
    def device(self) -> torch.device:
        return self._embedding_table.device

    @property
    def dtype(self) -> torch.dtype:
        return self._embedding_table.dtype

    @property
    def computing_dtype(self) -> torch.dtype:
        """The dtype of matrix products, which autocast may have lowered."""
        kind = self.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.dtype

    @property
    def _embedding_table(self) -> Tensor:
        # Under ZeRO-3, reading `.weight` would gather it, on this rank alone.
        return next(self._stock.get_input_embeddings().parameters())

    @property
    def extra_weights(self) -> ExtraWeights | StoredExtraWeights | None:
        """The weights that a method has added, if any."""
        return self._extra_weights[0]

    def set_extra_weights(self, extra: ExtraWeights | StoredExtraWeights | None) -> None:
        self._extra_weights = [extra]

    def embed(self, ids: Tensor) -> Tensor:
        return self._stock.get_input_embeddings()(ids)

    @property
    def windows(self) -> list[int | None]:
        """Each decoder layer's sliding window, or None. Only causal_prefix attention has such layers."""
        config = self._stock.config
        kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]

    @property
    def is_self_conditioned(self) -> bool:
        return hasattr(self._stock.base_model, "self_conditioning")

    def open_block_inputs(self, embeddings: Tensor, signal: Tensor | None = None) -> Tensor:
        """Turns an open block's [..., width] embeddings into inputs. A self-conditioned model also takes a signal."""
        if not self.is_self_conditioned:
            return embeddings
        signal = torch.zeros_like(embeddings) if signal is None else signal.to(embeddings.dtype)
        return self._stock.base_model.self_conditioning(embeddings, signal)

    def logits(self, input_ids: Tensor) -> Tensor:
        """Computes [batch, length, vocab] logits for [batch, length] ids. Position i predicts token i."""
        ids = torch.as_tensor(input_ids, device=self.device)
        hidden = self._open_block_states(ids) if self.spec.causal_prefix else self.padded_states(ids)
        if self.spec.logit_shift:
            hidden = torch.cat([hidden[:, :1], hidden[:, :-1]], dim=1)
        return self._head(hidden)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.logits(input_ids)

    def _open_block_states(self, ids: Tensor) -> Tensor:
        """Runs every block, counted from position 0, as the open one after a token-causal copy of what precedes it."""
        clean, positions = self.embed(ids), torch.arange(ids.shape[1], device=ids.device)
        starts = positions - positions % (self.spec.block_size or 1)

        def attend(window: int | None) -> Dense:
            distance = torch.cat([positions, starts])[:, None] - positions  # to each clean key
            is_open = torch.arange(len(distance), device=ids.device)[:, None] >= len(positions)
            before = (distance >= is_open.long()) & (distance < (window or len(positions) + 1))
            return Dense(torch.cat([before, is_open & (starts.repeat(2)[:, None] == starts)], dim=1)[None], len(ids))

        inputs = torch.cat([clean, self.open_block_inputs(clean)], dim=1)
        return self._decode(inputs, positions.repeat(2)[None], ByWindow(self.windows, attend), None)[
            :, len(positions) :
        ]

    def idle_states(self) -> Tensor:
        """Runs the body on one dummy token, for a rank that has no work but owes its peers a pass: [1, width]."""
        zero = torch.zeros(1, dtype=torch.long, device=self.device)
        # `needed` makes a checkpointed layer start again where a real pass's does, so ZeRO-3 gathers in one order.
        return self.embedded_states(self.open_block_inputs(self.embed(zero[None])), None, needed=zero)[0]

    def padded_states(self, ids: Tensor, lengths: np.ndarray | None = None, needed: Tensor | None = None) -> Tensor:
        """Runs the body on right-padded [batch, length] ids, and returns unshifted [batch, length, width] states.

        Blocks are counted from position 0. Given the `needed` places in the flattened rows, it may leave the states at
        all others unfinished.
        """
        real = None if lengths is None else np.arange(ids.shape[1]) < lengths[:, None]
        return self.embedded_states(self.embed(ids), real, needed=needed)

    def embedded_states(
        self, inputs: Tensor, real: np.ndarray | None, positions: Tensor | None = None, needed: Tensor | None = None
    ) -> Tensor:
        """The same for [batch, length, width] embeddings, which are padding where [batch, length] `real` is false."""
        keys = None if real is None or real.all() else upload(real, inputs.device)
        if positions is None:
            positions = torch.arange(inputs.shape[1], device=inputs.device)
        if self.is_encoder:
            body = self._stock.base_model
            first = getattr(body.embeddings, "padding_idx", -1) + 1  # RoBERTa counts positions from there
            return body(inputs_embeds=inputs, attention_mask=keys, position_ids=positions[None] + first)[0]
        visible = None if keys is None else keys[:, None, :]
        if self.spec.block_causal and self.spec.block_size:
            blocks = positions // self.spec.block_size
            earlier = (blocks[None, :] <= blocks[:, None])[None]
            visible = earlier if visible is None else earlier & visible
        return self._decode(inputs, positions[None], Dense(visible, len(inputs)), needed)

    def packed_states(self, inputs: Tensor, positions: Tensor, attend: Attend, needed: Tensor | None = None) -> Tensor:
        """Runs the body on [tokens, width] embeddings of many sequences, which `attend` keeps apart.

        Of the [tokens, width] states, only those at the `needed` places, if it is given, are finished.
        """
        return self._decode(inputs[None], positions[None], attend, needed)[0]

    def _decode(self, inputs: Tensor, positions: Tensor, attend: Attend, needed: Tensor | None) -> Tensor:
        if self.has_dropout_on:  # a seed's dropout is drawn for every position
            needed = None
        if self._lean:
            return self._lean(inputs, positions, attend, needed)
        # Given ids, some classes search them for padding, which waits for the device.
        body = self._stock.base_model
        return body(inputs_embeds=inputs, position_ids=positions, use_cache=False, attend=attend, needed=needed)[0]

    def _head(self, hidden: Tensor) -> Tensor:
        """Computes [..., vocab] logits from [..., width] states."""
        if not self.is_encoder:
            logits = self._stock.get_output_embeddings()(hidden)
            cap = getattr(self._stock.config, "final_logit_softcapping", None)
            return (logits.float() / cap).tanh() * cap if cap else logits
        # A masked LM's head is several layers, registered in the order in which they run.
        for layer in self._stock.children():
            if layer is not self._stock.base_model and not isinstance(layer, nn.CrossEntropyLoss | ExtraWeights):
                hidden = layer(hidden)
        return hidden

    def token_logits(self, hidden: Tensor, widened: bool = True) -> Tensor:
        """Computes [tokens, vocab] logits with the mask token left out, in float32 if `widened`."""
        logits = self._head(hidden).float() if widened else self._head(hidden)
        if self.spec.mask_id is not None:
            logits[:, self.spec.mask_id].fill_(-torch.inf)
        return logits

    def _in_training_mode(self, checkpointable: bool) -> list[nn.Module]:
        """Lists the modules in training mode: the layers, whose mode switches checkpointing, or all the others."""
        modules = (module for module in self._stock.modules() if module.training)
        return [module for module in modules if isinstance(module, GradientCheckpointingLayer) == checkpointable]

    @property
    def checkpoints_activations(self) -> bool:
        """Whether a pass would now run its layers again in the backward pass."""
        return torch.is_grad_enabled() and any(layer.gradient_checkpointing for layer in self._in_training_mode(True))

    @property
    def has_dropout_on(self) -> bool:
        """Whether a decoder's next pass would draw dropout."""
        return self._last_mlp[0].training

    def switch_dropout_off(self) -> None:
        """Switches dropout off. Unlike `eval()`, it leaves activation checkpointing on."""
        for module in self._in_training_mode(checkpointable=False):
            module.training = False

    def without_dropout(self) -> AbstractContextManager[None]:
        return _out_of_training_mode(self._in_training_mode(checkpointable=False))

    def without_checkpointing(self) -> AbstractContextManager[None]:
        return _out_of_training_mode(self._in_training_mode(checkpointable=True))

    def with_frozen_weights(self) -> AbstractContextManager[None]:
        """Speeds up passes without a gradient, for as long as the weights stay whole and unchanged."""
        return self._lean.frozen(Dtypes(self.dtype, self.computing_dtype)) if self._lean else nullcontext()

    def before_each_pass(self, call: Callable[[], None]) -> RemovableHandle:
        """Registers a function that is called once as each pass of the body starts."""
        body = self._stock.base_model
        return (body.rotary_emb if self._lean else body).register_forward_pre_hook(lambda *_: call())

    @property
    def max_positions(self) -> int:
        return self._stock.config.max_position_embeddings

    def check_length(self, length: int) -> None:
        if length > (limit := self.max_positions):
            raise UserError(
                f"A prompt and its response take {length} positions, but the model has {limit}. "
                "Lower sampling.max_new_tokens or data.max_prompt_tokens."
            )
