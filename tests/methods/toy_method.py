"""A whole method, written outside the package: sampling and scoring under a random bias on the logits.

Run as a script, it adds its line to the table, and then runs the `rl-dlm` commands that it is given as JSON.
"""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from rl_dlm.methods.table import SAMPLERS
from rl_dlm.rollout.section import SamplerSection


class BiasConfig(SamplerSection):
    deviation: float = 1.0
    unused_keys = ("order",)
    sampler, scorer = "__main__:BiasedSampler", "__main__:BiasedScorer"


SAMPLERS["bias"] = BiasConfig

from rl_dlm.cli.main import main  # noqa: E402
from rl_dlm.estimators.scorer import Scorer  # noqa: E402
from rl_dlm.rollout.rollout import Rollout  # noqa: E402
from rl_dlm.rollout.sampler import Sampler  # noqa: E402


@dataclass(frozen=True, kw_only=True)
class BiasedRollout(Rollout):
    bias: np.ndarray  # [vocab]


class BiasedSampler(Sampler):
    """Draws the whole response in one pass."""

    def decode(self, requests, group_size):
        return [self.one(request) for request in requests]

    def one(self, request):
        start, length = len(request.prompt_ids), request.canvas_end - len(request.prompt_ids)
        ids = torch.tensor([request.prompt_ids + [self.spec.mask_id] * length])
        logits = self.model.token_logits(self.model.padded_states(ids)[0, start:])
        bias = self.config.bias.deviation * request.rng.standard_normal(logits.shape[1], np.float32)
        log_probs = (logits + torch.from_numpy(bias)).log_softmax(-1).numpy()
        tokens = (log_probs + request.rng.gumbel(size=log_probs.shape)).argmax(1)
        rollout = self.make_rollout(
            request, tokens.tolist(), [0] * length, log_probs[range(length), tokens].tolist(), 1
        )
        SAMPLED[bias.tobytes()] = sum(rollout.log_probs)
        return BiasedRollout(**vars(rollout), bias=bias)


class BiasedScorer(Scorer):
    def __call__(self, plans):
        scores = super().__call__(plans)
        for plan, total in zip(plans, scores.total().tolist(), strict=True):
            # Only a rollout's first score is under the weights that drew it.
            if (sampled := SAMPLED.pop(plan.response.method_state["bias"].tobytes(), None)) is not None:
                GAPS.append(abs(total - sampled))
        return scores

    def targets(self, plans):
        biases = [p.response.method_state["bias"] for p in plans for view in p.views for _ in view.scored]
        return [
            *super().targets(plans),
            torch.from_numpy(np.array(biases, np.float32).reshape(-1, self.model.backbone.config.vocab_size)),
        ]

    def log_probs(self, logits, tokens, biases):
        return (logits + biases).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


SAMPLED, GAPS = {}, []

if __name__ == "__main__":
    for arguments in json.loads(sys.argv[1]):
        sys.argv = ["rl-dlm", *arguments]
        with suppress(SystemExit):
            main()
    print(json.dumps(GAPS))
