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


def _by_position(prefix: Tensor, registers: int, length: int, padded: int) -> Tensor:
    """Gives each position its span's register, as [padded, width]. A span whose register is left out gets zeros."""
    whole = pad(prefix.flip(0), (0, 0, 0, registers - len(prefix)))
    return pad(whole[upload(span_of(length, registers), prefix.device)], (0, 0, 0, padded - length))


def guided_states(
    model: DiffusionLM, ids: Tensor, lengths: np.ndarray, prefixes: Sequence[Tensor | np.ndarray]
) -> Tensor:
    """Runs the body on right-padded [batch, length] ids, each row behind its own [registers, width] prefix.

    With `spans`, the prefix is added to the row's inputs instead. Returns the text's [batch, length, width] states.
    """
    inputs = model.embed(ids)
    rows = [torch.as_tensor(prefix).to(inputs) for prefix in prefixes]
    if (guide := Guide.of(model)).settings["spans"]:
        added = [_by_position(row, len(guide.slots), n, ids.shape[1]) for row, n in zip(rows, lengths, strict=True)]
        inputs, rows = inputs + torch.stack(added), [row[:0] for row in rows]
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
