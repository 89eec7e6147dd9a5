"""The training objectives of CRoCoDiL's two stages."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.methods.crocodil.guide import Guide
from rl_dlm.methods.crocodil.prior import NOISE_LEVELS
from rl_dlm.methods.crocodil.scorer import GuidedScorer
from rl_dlm.objectives.supervised import Item, SupervisedObjective
from rl_dlm.randomness import generator

# Decoding uses latents without noise, and a model with no latent keeps an unguided mode.
NOISELESS_SHARE = UNGUIDED_SHARE = 0.1
STANDARDISING_TEXTS = 2048
# Encoding a text costs far more than a pass of the prior, so each latent is noised several times.
NOISE_DRAWS = 16
# Until the demasker can read the latent, what tells texts apart is noise to it, and a fast encoder unlearns that.
PRETRAINED_RATE = 1e-5


def _guided(response: Response, prefix: Tensor) -> Response:
    return replace(response, method_state={"prefix": prefix})


def _fully_masked(response: Response) -> Plan:
    return Plan(response, [response.view(response.positions, 1.0)])


class GuideObjective(SupervisedObjective):
    guide: Guide

    def encode(self, texts: Sequence[np.ndarray]) -> Tensor:
        if not texts:
            return self.guide.slots.new_zeros(0, len(self.guide.slots), self.guide.settings["latent_width"]).float()
        return self.guide.encoder(self.model, [text.tolist() for text in texts])

    def touching_all(self, loss: Tensor) -> Tensor:
        """Gives every parameter a gradient, since DDP also waits for those that this micro-batch did not use."""
        return loss + 0 * sum(p.flatten()[0] for p in self.guide.parameters() if p.requires_grad)


class AutoencoderObjective(GuideObjective):
    def prepare(self) -> None:
        self.require_attention(block_causal=False)
        if self.model.extra_weights is None:
            self.guide = Guide.new(self.model, self.section, self.seed)
        else:
            self.guide = Guide.of(self.model)
            self.require_same(self.guide.settings, self.section.architecture())
        for name, parameter in self.guide.named_parameters():
            parameter.requires_grad_(not name.startswith("prior."))
        self.attach(self.guide)

    def learning_rates(self) -> dict[nn.Parameter, float | None]:
        config = self.section
        rate = config.encoder_learning_rate or (PRETRAINED_RATE if config.encoder else config.new_learning_rate)
        rates = dict.fromkeys(self.guide.parameters(), config.new_learning_rate)
        # Spans are read from the first step on, so their new layers need not wait for the demasker.
        slow = self.guide.encoder.body if config.spans else self.guide.encoder
        return rates | dict.fromkeys(slow.parameters(), rate)

    def noised(self, latent: Tensor, rng: np.random.Generator) -> Tensor:
        """Adds noise that leaves the set cosine, then applies nested dropout: only the first k registers stay."""
        deviation = (self.section.cosine**-2 - 1) ** 0.5 * (rng.random() >= NOISELESS_SHARE)
        counts = sorted({len(latent), *(2**power for power in range(len(latent).bit_length()))})
        kept = rng.choice(counts[-1:] if self.section.spans else counts) * (rng.random() >= UNGUIDED_SHARE)
        return (latent + deviation * latent.new_tensor(rng.standard_normal(latent.shape)))[:kept]

    def loss(self, items: Sequence[Item], scorer: Scorer) -> Tensor:
        plans = []
        for (response, key), latent in zip(items, self.encode([r.tokens for r, _ in items]), strict=True):
            rng = generator("method", key)
            guided = _guided(response, self.guide.prefix(self.noised(latent, rng)))
            in_full = rng.random() < self.section.full_mask_share
            plans += [_fully_masked(guided)] if in_full else self.plans([(guided, key)], scorer)
        return self.touching_all(-GuidedScorer(**vars(scorer))(plans).total().sum())

    def eval_losses(self, items: Sequence[Item], scorer: Scorer) -> dict[str, Tensor]:
        """Adds the loss with every token masked, under the text's own latent, another text's, and none."""
        latents, losses = self.encode([response.tokens for response, _ in items]), super().eval_losses(items, scorer)
        for name, chosen in (("right", latents), ("other", latents.roll(1, 0)), ("no", latents[:, :0])):
            responses = [_guided(r, p) for (r, _), p in zip(items, self.guide.prefix(chosen), strict=True)]
            losses[f"loss_{name}_latent"] = (
                -GuidedScorer(**vars(scorer))(list(map(_fully_masked, responses))).total().sum()
            )
        return losses


class PriorObjective(GuideObjective):
    def prepare(self) -> None:
        self.guide = guide = Guide.of(self.model)
        if guide.has_current_prior():
            self.require_same(guide.settings["prior"], self.section.architecture(len(guide.slots)))
        else:
            order = generator("data order", (self.seed, 0, 0)).permutation(len(self.training_set))
            texts, size = [self.training_set[i].tokens for i in order[:STANDARDISING_TEXTS]], self.batch_size
            latents = torch.cat([self.encode(texts[first : first + size]) for first in range(0, len(texts), size)])
            guide.add_prior(self.section, latents, self.seed)
        self.model.requires_grad_(False)
        self.prior = guide.current_prior().requires_grad_(True)
        self.attach(guide)

    def loss(self, items: Sequence[Item], scorer: Scorer) -> Tensor:
        if not items:
            return self.touching_all(self.prior.null.new_zeros(()))
        prior, masked, noise, levels = self.prior, [], [], []
        for response, key in items:
            rng, ids = generator("method", key), response.canvas.copy()
            # Half of the conditions are those that sampling starts from, and half those of a refresh.
            rate = 1.0 if rng.random() < 0.5 else rng.random()
            ids[response.positions[rng.random(len(response)) < rate]] = response.spec.mask_id
            masked.append(ids.tolist())
            noise.append(rng.standard_normal((NOISE_DRAWS, *prior.mean.shape), np.float32))
            levels.append(rng.integers(NOISE_LEVELS, size=NOISE_DRAWS))
        encoded = self.encode([response.tokens for response, _ in items]), self.guide.conditions(self.model, masked)
        errors = prior.errors(
            *(each.repeat_interleave(NOISE_DRAWS, dim=0) for each in encoded),
            *(torch.from_numpy(np.concatenate(each)).to(self.model.device) for each in (noise, levels)),
        )
        by_text = errors.view(len(items), NOISE_DRAWS).mean(1)
        return self.touching_all(by_text @ by_text.new_tensor([len(response) for response, _ in items]))
