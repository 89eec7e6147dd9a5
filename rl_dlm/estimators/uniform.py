"""What `full_block` and `trajectory` are for a model that denoises uniform noise."""

import numpy as np

from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Response, View


def stop_positions(response: Response) -> np.ndarray:
    return response.positions[np.isin(response.tokens[response.positions], response.spec.stop_ids)]


def corrupted(response: Response, block: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws a rate, and replaces each of the block's tokens by a uniform one at that rate."""
    replaced = rng.random(len(block)) < rng.random()
    return np.where(replaced, rng.integers(response.spec.noise_tokens or 0, size=len(block)), response.tokens[block])


def denoising_surrogate(response: Response, rng: np.random.Generator, *, views: int = 1) -> list[View]:
    """Sees every canvas once, or `views` times, and scores all of its tokens up to the stop token.

    This is minus the training loss, and no bound on the likelihood. An unchanged token is a target too, since the model
    cannot tell it from noise.
    """
    stops = stop_positions(response)
    stops_there = len(stops) and response.method_state.get("stop_at_eos", True)
    last, plan = stops[0] if stops_there else len(response.tokens), []
    for block in (block for block in response.blocks if block[0] <= last):
        scored = block[block <= last]
        weights = np.full(len(scored), 1 / views)
        plan += [View(block[0], corrupted(response, block, rng), scored, weights) for _ in range(views)]
    return plan


def trajectory(response: Response, rng: np.random.Generator, *, steps: int | None = None) -> list[View]:
    """Scores every draw that a step accepted, from the canvas that the step saw. Noise is left out: it cancels.

    With `steps`, it scores a uniform sample of so many of each canvas's steps, rescaled so as to be unbiased.
    """
    if "inputs" not in (record := response.method_state):
        raise UserError("The trajectory estimator needs the steps that this model's sampler records during training.")
    views = []
    for number, block in enumerate(response.blocks):
        every = np.flatnonzero(record["canvases"] == number)
        kept = every if steps is None or len(every) <= steps else np.sort(rng.choice(every, steps, replace=False))
        for step in kept.tolist():
            accepted = record["accepted"][step]
            weights = np.full(accepted.sum(), len(every) / len(kept))
            state = {"step": step, "log_probs": record["drawn_log_probs"][step][accepted]}
            views.append(View(block[0], record["inputs"][step], block[accepted], weights, method_state=state))
    return views
