"""DSL's codebook, and its converter from noisy codes to input embeddings (Yu et al., 2026)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from rl_dlm.errors import UserError
from rl_dlm.estimators.scorer import LOGITS_PER_CALL, recomputed
from rl_dlm.models.checkpoints.weights import gathered
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.extra_weights import ExtraWeights, StoredExtraWeights
from rl_dlm.models.heap import LARGEST_IN_HEAP

LLADA_LOG_VOCABULARY = 11.75
CPU_WEIGHTS = LARGEST_IN_HEAP // 5  # a larger slice of float32 would be mapped and faulted in anew each time
UNIFORM_SHARE = 0.05  # of a prior by frequency, so that a token which the training text lacks can still be read
_AUTHORS_NAMES = {
    "noise_embed.weight": "codes",
    "converter.beta": "beta",
    "converter.logit_bias": "logit_bias",
    "converter.backbone_embedding.weight": "mixture",
    "converter.backbone_embedding.bias": "bias",
    "converter.residual_proj.weight": "highpass",
    "converter.residual_proj.bias": "highpass_bias",
}


class Converter(ExtraWeights):
    """Turns noisy codes into input embeddings. Without `mixture`, it is tied to the backbone's embeddings."""

    kind = "dsl"
    codes: Tensor  # [vocab, code]
    beta: Tensor
    logit_bias: Tensor  # [vocab + 1], the mask slot last
    mixture: Tensor | None  # [width, vocab + 1]
    bias: Tensor  # [width]
    highpass: Tensor | None  # [width, code]
    highpass_bias: Tensor | None

    def __init__(self, tensors: Mapping[str, Tensor], settings: Mapping[str, float]) -> None:
        super().__init__()
        self.settings = dict(settings)
        self.register_buffer("codes", tensors["codes"].float())
        for name in ("beta", "logit_bias", "mixture", "bias", "highpass", "highpass_bias"):
            self.register_parameter(name, nn.Parameter(tensors[name].float()) if name in tensors else None)

    @classmethod
    def new(
        cls, model: DiffusionLM, code_width: int, beta: float, tied: bool, seed: int, text: Tensor | None = None
    ) -> "Converter":
        """Makes a converter whose prior is uniform, or the frequencies of the [tokens] ids in `text`."""
        parameters = list(model.backbone.get_input_embeddings().parameters())
        with gathered(parameters):
            table = parameters[0].detach()
            (size, width), mask = table.shape, table[model.spec.mask_id]
            tensors = {} if tied else {"mixture": torch.cat([table, mask[None]]).T.contiguous()}
        codes = torch.randn(size, code_width, generator=torch.Generator().manual_seed(seed))
        # At z = 0 the mask slot then has half of the weight.
        logit_bias = torch.cat([torch.zeros(size), torch.tensor([math.log(size)])])
        settings = {}
        if text is not None:
            prior = (1 - UNIFORM_SHARE) * text.bincount(minlength=size) / len(text) + UNIFORM_SHARE / size
            logit_bias[:-1], settings["prior_entropy"] = (size * prior).log(), float(torch.special.entr(prior).sum())
        tensors |= {"codes": normalize(codes), "beta": torch.tensor([beta]), "logit_bias": logit_bias}
        return cls(tensors | {"bias": torch.zeros(width)}, settings).to(model.device)

    @classmethod
    def of(cls, model: DiffusionLM) -> "Converter":
        """Returns the model's converter, and builds it from the stored tensors on first use."""
        extra = model.extra_weights
        if extra is None or extra.kind != cls.kind:
            raise UserError("This model has no DSL converter. Adapt it first: `rl-dlm sft` with objective: dsl.")
        if isinstance(extra, StoredExtraWeights):
            tensors = {_AUTHORS_NAMES.get(name, name): tensor for name, tensor in extra.tensors.items()}
            if missing := {"codes", "beta", "logit_bias", "bias"} - tensors.keys():
                raise UserError(f"This model's DSL converter lacks {', '.join(sorted(missing))}. Copy it again.")
            if "noise_embed.weight" in extra.tensors:  # stored in bfloat16, so not quite of unit length
                tensors["codes"] = normalize(tensors["codes"].float())
            extra = cls(tensors, extra.settings).to(model.device).requires_grad_(False)
            model.set_extra_weights(extra)
        assert isinstance(extra, cls)
        return extra

    @property
    def snr_scale(self) -> float:
        """The factor on the paper's SNRs. Those that decide a token scale with the prior's entropy, ln V if uniform."""
        return self.settings.get("prior_entropy", math.log(len(self.codes))) / LLADA_LOG_VOCABULARY

    def slot_weights(self, z: Tensor, sharpness: float = 1.0) -> Tensor:
        """Computes q, [tokens, vocab + 1], from [tokens, code] codes. The mask slot's code is zero."""
        codes = nn.functional.pad(self.codes.float(), (0, 0, 0, 1))
        return linear(sharpness * self.beta.float() * z, codes, self.logit_bias.float()).softmax(-1)

    def forward(self, z: Tensor, model: DiffusionLM, sharpness: float = 1.0) -> Tensor:
        """Converts [tokens, code] noisy codes to [tokens, width] input embeddings, in slices that bound memory."""

        def convert(z: Tensor) -> Tensor:
            with torch.autocast(z.device.type, enabled=False):
                q = self.slot_weights(z, sharpness)
            if self.mixture is None:
                table = model.backbone.get_input_embeddings().weight
                of_tokens, of_mask = q.to(table.dtype).split(len(table), dim=1)
                inputs = of_tokens @ table + of_mask * table[model.spec.mask_id] + self.bias
            else:
                inputs = linear(q.to(self.bias.dtype), self.mixture, self.bias)
            if self.highpass is not None:
                along = normalize(q[:, :-1] @ self.codes.float())
                across = z - (z * along).sum(1, keepdim=True) * along
                inputs = inputs + linear(across.to(self.bias.dtype), self.highpass, self.highpass_bias)
            return inputs

        weights = min(LOGITS_PER_CALL, CPU_WEIGHTS) if z.is_cpu else LOGITS_PER_CALL
        return torch.cat([recomputed(convert, rows) for rows in z.split(weights // len(self.codes) + 1)])
