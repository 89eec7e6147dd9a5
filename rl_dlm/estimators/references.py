"""Lays reference completions out as a sampler would write them."""

import numpy as np

from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Response
from rl_dlm.rollout.sampler import Sampler


def reference_response(sampler: Sampler, prompt: list[int], text: str | None) -> Response | None:
    """Encodes a text, and fills its last block with stop tokens. Returns None if there is none, or it is too long."""
    if text is None:
        return None
    spec, size, config = sampler.spec, sampler.block_size, sampler.config
    ids = sampler.model.tokenizer.encode(text, add_special_tokens=False)
    if spec.mask_id in ids:
        raise UserError(f"A text holds the mask token: {text!r:.200}. Remove it, or choose another model.mask_token.")
    if len(ids) > config.max_new_tokens:
        return None
    canvas_end = sampler.canvas_end(len(prompt))
    end = spec.block_end(len(prompt), size, len(prompt) + len(ids)) if config.stop_at_eos else canvas_end
    tokens = prompt + ids + [spec.stop_ids[0]] * (min(end, canvas_end) - len(prompt) - len(ids))
    # A supervised model must serve any sampler, and one that reveals several tokens a step starts from a masked block.
    return Response(spec, np.array(tokens), len(prompt), size, canvas_end, any_order=True)
