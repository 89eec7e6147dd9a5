"""The rows that are being decoded."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.transfers import upload
from rl_dlm.randomness import Key
from rl_dlm.rollout.buckets import Buckets
from rl_dlm.rollout.cache import KVCache
from rl_dlm.rollout.sampler import Request

MASKED, GIVEN = -1, -2  # in place of a reveal step

# Kept on the host, so that planning a pass never waits for the device.
PROGRESS = np.dtype(
    [
        (name, np.int64)
        for name in (
            "request",
            "prompt_length",
            "canvas_end",
            "cached",  # positions whose keys and values are final
            "reused",  # those of them that the episode's last turn left
            "start",  # of the open block
            "end",
            "masks",  # left in the open block
            "block_step",
            "step",
        )
    ]
)


class DecodeBatch:
    """The tokens, cache and progress of up to `size` rows.

    Live rows are always the leading ones, so a pass reads a slice of the cache and never gathers it.
    """

    def __init__(
        self, model: DiffusionLM, requests: Sequence[Request], block_size: int, buckets: Buckets, cache: KVCache | None
    ) -> None:
        self.spec, self.device, self.block_size = model.spec, model.device, block_size
        self.requests, self.buckets, self.cache = requests, buckets, cache
        self.size, self.live = buckets.max_rows, 0
        self._progress = np.zeros(self.size, dtype=PROGRESS)
        # A block's worth of slack lets a short last block be read at full width. It is never masked.
        shape = buckets.rows(self.size), max(request.canvas_end for request in requests) + block_size
        self.tokens = torch.zeros(shape, dtype=torch.long, device=self.device)
        self.reveal_steps = torch.zeros_like(self.tokens)
        self.log_probs = torch.zeros_like(self.tokens, dtype=torch.float32)
        self.entropies = torch.zeros_like(self.log_probs)
        self.confidences = torch.zeros_like(self.log_probs)

    @property
    def progress(self) -> np.ndarray:
        return self._progress[: self.live]

    def to_device(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def by_row(self, values: np.ndarray) -> Tensor:
        """Uploads the live rows' [live, ...] values, and zeros for the rest of their bucket."""
        padded = np.zeros((self.buckets.rows(self.live), *values.shape[1:]), values.dtype)
        padded[: self.live] = values
        return self.to_device(padded)

    @property
    def records(self) -> tuple[Tensor, ...]:
        return self.tokens, self.reveal_steps, self.log_probs, self.entropies, self.confidences

    def responses(self, rows: np.ndarray, ends: np.ndarray) -> list[list[int]]:
        """Returns each of these rows' tokens from its prompt to its end. That waits for the device."""
        tokens, starts = self.tokens[self.to_device(rows)].cpu().numpy(), self.progress["prompt_length"][rows]
        return [row[start:end].tolist() for row, start, end in zip(tokens, starts, ends, strict=True)]

    def add(self, indices: Sequence[int]) -> np.ndarray:
        """Starts these requests, and returns their rows."""
        rows = np.arange(self.live, self.live + len(indices))
        tokens = np.full((len(rows), self.tokens.shape[1]), self.spec.mask_id)
        steps = np.full_like(tokens, GIVEN)
        for offset, index in enumerate(indices):
            prompt, canvas_end, *_ = self.requests[index]
            tokens[offset, : len(prompt)] = prompt
            steps[offset, len(prompt) : canvas_end] = MASKED
            start = self.spec.first_block_start(len(prompt), self.block_size)
            end = min(start + self.block_size, canvas_end)
            self._progress[rows[offset]] = (index, len(prompt), canvas_end, 0, 0, start, end, end - len(prompt), 0, 0)
        self.tokens[self.live : self.live + len(rows)] = self.to_device(tokens)
        self.reveal_steps[self.live : self.live + len(rows)] = self.to_device(steps)
        self.live += len(rows)
        return rows

    def take_over(self, earlier: "DecodeBatch", kept: Mapping[tuple[Key, int], int]) -> None:
        """Gives each live row the keys that its episode's last turn left in `earlier`, which has the same cache.

        `kept` counts each episode's tokens that its next prompt starts with.
        """
        ended = earlier._progress[: len(earlier.requests)]
        rows = {earlier.requests[index].episode: row for row, index in enumerate(ended["request"])}
        progress, episodes = self.progress, [self.requests[index].episode for index in self.progress["request"]]
        sources = np.array([rows[episode] for episode in episodes])
        for row, (episode, before) in enumerate(zip(episodes, ended[sources], strict=True)):
            # The prompt's last token runs again, since the first prediction may be read from it.
            common = min(before["cached"], kept[episode], progress["prompt_length"][row] - 1)
            lengths = before["prompt_length"], progress["prompt_length"][row]
            progress["reused"][row] = self.spec.reusable_length(common, lengths, self.block_size)
        progress["cached"] = progress["reused"]
        assert self.cache is not None
        self.cache.copy_rows(self.to_device(sources), self.to_device(np.arange(self.live)))

    def open_next_block(self, rows: np.ndarray) -> None:
        progress = self.progress
        progress["start"][rows] = progress["end"][rows]
        progress["end"][rows] = np.minimum(progress["end"] + self.block_size, progress["canvas_end"])[rows]
        progress["masks"][rows] = (progress["end"] - progress["start"])[rows]
        progress["block_step"][rows] = 0

    def remove(self, rows: np.ndarray, keep: bool) -> None:
        """Takes these rows out, and fills the gaps with the last live rows. To `keep` them, the two change places."""
        staying = self.live - len(rows)
        gaps, movers = rows[rows < staying], np.setdiff1d(np.arange(staying, self.live), rows)
        self.live = staying
        if len(gaps):
            if keep:
                gaps, movers = np.concatenate([gaps, movers]), np.concatenate([movers, gaps])
            self._progress[gaps] = self._progress[movers]
            targets, sources = self.to_device(gaps), self.to_device(movers)
            for tensor in self.records:
                tensor[targets] = tensor[sources]
            if self.cache is not None:
                self.cache.copy_rows(sources, targets)
