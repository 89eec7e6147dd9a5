"""Runs the demasker behind a latent's embeddings."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rl_dlm.estimators.packing.canvases import canvas_rows
from rl_dlm.estimators.plan import Plan
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.methods.crocodil.guide import Guide
from rl_dlm.methods.crocodil.text_encoder import span_of
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.transfers import upload


def guided_states(
    model: DiffusionLM, ids: Tensor, lengths: np.ndarray, prefixes: Sequence[Tensor | np.ndarray]
) -> Tensor:
    """Runs the body on right-padded [batch, length] ids, each row behind its own [registers, width] prefix.

    Returns the text's [batch, length, width] states.
    """
    inputs = model.embed(ids)
    rows = [torch.as_tensor(prefix).to(inputs) for prefix in prefixes]
    if (guide := Guide.of(model)).settings["spans"]:
        count = len(guide.slots)
        whole = (pad(row.flip(0), (0, 0, 0, count - len(row))) for row in rows)
        added = [row[upload(span_of(n, count), model.device)] for row, n in zip(whole, lengths, strict=True)]
        added = pad_sequence(added, batch_first=True)
        inputs, rows = inputs + pad(added, (0, 0, 0, ids.shape[1] - added.shape[1])), [row[:0] for row in rows]
    # Prefixes end where the text begins, so that a local attention window does not see their padding.
    front = pad_sequence(rows, batch_first=True, padding_side="left")
    places = np.arange(-front.shape[1], ids.shape[1])
    real = (places >= -np.array([len(row) for row in rows])[:, None]) & (places < lengths[:, None])
    positions = upload(places.clip(min=0), model.device)
    return model.embedded_states(torch.cat([front, inputs], dim=1), real, positions)[:, front.shape[1] :]


class GuidedScorer(Scorer):
    """Scores each response under the latent that guided it."""

    def states(self, plans: Sequence[Plan]) -> Tensor:
        if not plans:
            return super().states(plans)
        ids, lengths, sources = canvas_rows(self.model, plans)
        prefixes = [plan.response.method_state["prefix"] for plan in plans for _ in plan.views]
        states = guided_states(self.model, ids, lengths, prefixes)
        return states.flatten(0, 1).index_select(0, upload(sources, self.model.device))
