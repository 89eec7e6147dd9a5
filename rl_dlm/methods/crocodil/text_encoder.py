"""CRoCoDiL's encoder, which sums up a text, perhaps partly masked, in a few registers."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoTokenizer, BertConfig

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.families import MASKED_TYPES
from rl_dlm.models.checkpoints.files import no_progress_bars
from rl_dlm.models.diffusion_lm import DiffusionLM


def small_encoder(model: DiffusionLM, width: int, layers: int, registers: int) -> dict[str, Any]:
    """Returns the settings of a new encoder, which reads the demasker's own ids."""
    shape = model.backbone.config
    config = BertConfig(
        vocab_size=shape.vocab_size,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=min(shape.max_position_embeddings, 4096) + registers,
        initializer_range=0.06,
        pad_token_id=None,
    )
    return {"config": config.to_dict()}


def pretrained_encoder(name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Loads an encoder, and returns its settings, which hold its tokenizer, and its weights."""
    try:
        with no_progress_bars():
            if (kind := AutoConfig.from_pretrained(name).model_type) not in MASKED_TYPES:
                raise UserError(f"objective.encoder must be one of {', '.join(MASKED_TYPES)}, but {name} is {kind}.")
            body, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except OSError as error:
        raise UserError(f"objective.encoder: cannot load {name}: {error}") from None
    settings = {"tokenizer": tokenizer.backend_tokenizer.to_str(), "mask_token": tokenizer.mask_token}
    return settings | {"config": body.config.to_dict()}, body.state_dict()


def span_of(length: int, registers: int) -> np.ndarray:
    """Cuts a text into equal spans, and returns the [length] register of each position."""
    return np.arange(length) * registers // length


def _text(model: DiffusionLM, ids: Sequence[int], mask_token: str) -> str:
    runs = ((masked, list(run)) for masked, run in groupby(ids, key=lambda token: token == model.spec.mask_id))
    return "".join(
        f" {mask_token}" * len(run) if masked else model.tokenizer.decode(run, skip_special_tokens=True)
        for masked, run in runs
    )


class TextEncoder(nn.Module):
    def __init__(self, settings: dict[str, Any], registers: int, width: int, spans: bool) -> None:
        super().__init__()
        self.spans = spans
        self.body = AutoModel.from_config(AutoConfig.for_model(**settings["config"]))
        hidden = self.body.config.hidden_size
        self.registers = nn.Parameter(0.06 * torch.randn(registers, hidden))
        self.to_latent = nn.Linear(hidden, width)
        self.mask_token = settings.get("mask_token", "")
        self.tokenizer = Tokenizer.from_str(settings["tokenizer"]) if "tokenizer" in settings else None
        if self.tokenizer:
            self.own_share = nn.Parameter(torch.zeros(hidden))
            self.tokenizer.no_padding()
            self.tokenizer.no_truncation()

    def own_ids(self, model: DiffusionLM, ids: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """Translates the demasker's ids into the encoder's, with its own token for each mask, and gives their spans."""
        count = len(self.registers) if self.spans else 1
        spans = span_of(len(ids), count)
        if self.tokenizer is None:
            return list(ids), spans
        encoding = self.tokenizer.encode(_text(model, ids, self.mask_token))
        borders = [len(_text(model, ids[:end], self.mask_token)) for end in spans.searchsorted(range(1, count))]
        return encoding.ids, np.searchsorted(borders, [end for _, end in encoding.offsets])

    def forward(self, model: DiffusionLM, texts: Sequence[Sequence[int]]) -> Tensor:
        """Encodes texts as [batch, registers, latent]. The registers stand first, where padding cannot move them."""
        device, count = self.registers.device, len(self.registers)
        rows, spans = zip(*(self.own_ids(model, ids) for ids in texts), strict=True)
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)
        if (length := count + ids.shape[1]) > (limit := self.body.config.max_position_embeddings):
            raise UserError(f"The encoder takes {limit} positions, not {length}. Lower sampling.max_new_tokens.")
        inputs = torch.cat([self.registers.expand(len(rows), -1, -1), self.body.get_input_embeddings()(ids)], dim=1)
        real = (
            torch.arange(length, device=device)
            < torch.tensor([count + len(row) for row in rows], device=device)[:, None]
        )
        states = self.body(inputs_embeds=inputs, attention_mask=real)[0]
        registers = states[:, :count]
        if self.tokenizer or self.spans:
            # At a new token, a pretrained encoder's state hardly depends on the text. Its mean over the text does.
            owners = pad_sequence(list(map(torch.from_numpy, spans)), batch_first=True, padding_value=-1).to(device)
            pooled = (owners[:, None] == torch.arange(count if self.spans else 1, device=device)[:, None]).to(states)
            means = pooled @ states[:, count:] / pooled.sum(2, keepdim=True).clamp(min=1)
            registers = (registers * self.own_share if self.tokenizer else registers) + means
        latent = self.to_latent(registers).float()
        # With no gain, the encoder cannot outgrow the noise of training.
        return nn.functional.layer_norm(latent, latent.shape[-1:])
