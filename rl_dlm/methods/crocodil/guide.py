"""What CRoCoDiL adds to a demasker: the encoder, the way in for its registers, and the prior."""

import hashlib
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from rl_dlm.errors import UserError
from rl_dlm.methods.crocodil.config import AutoencoderConfig, PriorConfig
from rl_dlm.methods.crocodil.prior import Prior
from rl_dlm.methods.crocodil.text_encoder import TextEncoder, pretrained_encoder, small_encoder
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.extra_weights import ExtraWeights, StoredExtraWeights


class Guide(ExtraWeights):
    kind = "crocodil"

    def __init__(self, settings: dict[str, Any], model: DiffusionLM) -> None:
        super().__init__()
        self.settings = settings = {"spans": False} | settings
        registers, width = settings["registers"], settings["latent_width"]
        table = model.backbone.get_input_embeddings().weight.detach()
        # Registers enter at the size of token embeddings. Those that are added to the text must not disturb it yet.
        scale = 0 if settings["spans"] else float(table[:4096].float().std())
        self.encoder = TextEncoder(settings["text_encoder"], registers, width, settings["spans"])
        self.from_latent = nn.Parameter(torch.randn(width, table.shape[1]) * scale / width**0.5)
        self.slots = nn.Parameter(torch.randn(registers, table.shape[1]) * scale)
        self.prior = Prior(latent_width=width, **settings["prior"]) if "prior" in settings else None
        self.to(model.device).eval()

    @classmethod
    def new(cls, model: DiffusionLM, config: AutoencoderConfig, seed: int) -> "Guide":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # torch's layers draw from the global generator
            if config.encoder:
                encoder, weights = pretrained_encoder(config.encoder)
            else:
                encoder = small_encoder(model, config.encoder_width, config.encoder_layers, config.registers)
            guide = cls(config.architecture() | {"text_encoder": encoder}, model)
        if config.encoder:
            guide.encoder.body.load_state_dict(weights)
        return guide

    @classmethod
    def of(cls, model: DiffusionLM) -> "Guide":
        """Returns the model's guide, and builds it from the stored tensors on first use."""
        extra = model.extra_weights
        if extra is None or extra.kind != cls.kind:
            raise UserError("This model has no latent encoder. Train one first: `rl-dlm sft`, objective: autoencoder.")
        if isinstance(extra, StoredExtraWeights):
            with torch.random.fork_rng(devices=[]):
                guide = cls(dict(extra.settings), model)
            guide.load_state_dict(extra.tensors)
            model.set_extra_weights(extra := guide.requires_grad_(False))
        assert isinstance(extra, cls)
        return extra

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode, since dropout would make a text's latent differ from call to call."""
        return super().train(False)

    def prefix(self, latents: Tensor) -> Tensor:
        """Embeds [..., registers, latent] latents as [..., registers, width] inputs, the first register last."""
        return (latents.to(self.slots.dtype) @ self.from_latent + self.slots[: latents.shape[-2]]).flip(-2)

    def encoder_digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.encoder.state_dict().values():
            # At the precision that survives a run under DeepSpeed.
            digest.update(tensor.bfloat16().float().cpu().numpy().tobytes())
        return digest.hexdigest()

    def has_current_prior(self) -> bool:
        return self.prior is not None and self.settings["prior_encoder"] == self.encoder_digest()

    def current_prior(self) -> Prior:
        if not self.has_current_prior():
            cause = "has no latent prior" if self.prior is None else "has a prior that was trained for another encoder"
            raise UserError(f"This model {cause}. Train one: `rl-dlm sft` with objective: latent_prior.")
        assert self.prior is not None
        return self.prior

    def add_prior(self, config: PriorConfig, latents: Tensor, seed: int) -> None:
        """Adds a new prior for this encoder, standardised on the [texts, registers, latent] `latents`."""
        shape = config.architecture(self.settings["registers"])
        if self.settings["spans"] and shape["registers"] < len(self.slots):
            raise UserError("Each of this model's registers guides a span of its own. Remove objective.registers.")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.prior = Prior(latent_width=self.settings["latent_width"], **shape).to(latents.device)
        self.prior.mean.copy_(latents.mean(0)[: shape["registers"]])
        self.prior.deviation.copy_(latents.std(0, correction=0)[: shape["registers"]].clamp(min=1e-3))
        self.settings |= {"prior": shape, "prior_encoder": self.encoder_digest()}

    def conditions(self, model: DiffusionLM, texts: Sequence[Sequence[int]]) -> Tensor:
        """Encodes partly masked texts as the prior's conditions. A start token and masks alone give the null one."""
        assert self.prior is not None
        conditions = self.prior.null.float().repeat(len(texts), 1, 1)
        if rows := [row for row, ids in enumerate(texts) if says_something(model, ids)]:
            conditions[rows] = self.prior.standardised(self.encoder(model, [texts[row] for row in rows]))
        return conditions


def says_something(model: DiffusionLM, ids: Sequence[int]) -> bool:
    return ids[0] not in model.tokenizer.all_special_ids or any(token != model.spec.mask_id for token in ids[1:])
