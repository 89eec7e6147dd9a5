"""Lays reference completions out as a sampler would write them."""

from dataclasses import replace

import numpy as np

from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Response
from rl_dlm.rollout.sampler import Sampler


def reference_response(sampler: Sampler, prompt: list[int], reply: str | list[int] | None) -> Response | None:
    """Ends a reply with one stop token, and pads its last block. Returns None if there is none, or it is too long."""
    if reply is None:
        return None
    spec, size, config, tokenizer = sampler.spec, sampler.block_size, sampler.config, sampler.model.tokenizer
    ids = tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else list(reply)
    if spec.mask_id in ids:
        raise UserError(
            f"A text holds the mask token: {tokenizer.decode(ids)!r:.200}. "
            "Remove it, or choose another model.mask_token."
        )
    stop = ids.pop() if ids and ids[-1] in spec.stop_ids else spec.stop_ids[0]
    if len(ids) > config.max_new_tokens:
        return None
    # Models pad with end-of-text. It has to be a stop token, since a sampler may reveal it before the turn's end.
    padding = next((each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id) if each in spec.stop_ids), stop)
    canvas_end = sampler.canvas_end(len(prompt))
    end = spec.block_end(len(prompt), size, len(prompt) + len(ids)) if config.stop_at_eos else canvas_end
    tokens = [*prompt, *ids, stop, *[padding] * (end - len(prompt) - len(ids))][: min(end, canvas_end)]
    # A supervised model must serve any sampler, and one that reveals several tokens a step starts from a masked block.
    return Response(spec, np.array(tokens), len(prompt), size, canvas_end, any_order=True)


def without_padding(response: Response) -> Response:
    """Ends a response with its last token of text and one stop token. The rest of the block stays masked."""
    if response.spec.mask_id is None:  # there the padding is input only, and no estimator scores it
        return response
    of_text = response.positions[~np.isin(response.tokens[response.positions], response.spec.stop_ids)]
    return replace(response, tokens=response.tokens[: max(of_text, default=response.prompt_length - 1) + 2])
