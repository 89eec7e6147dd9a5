"""The base of every sampler, which turns prompts into rollouts."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import torch

from rl_dlm.background import already
from rl_dlm.errors import UserError
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.randomness import Key, generator, in_turn
from rl_dlm.rollout.config import BaseSamplingConfig, block_size_for, check_sampling
from rl_dlm.rollout.rollout import Rollout


class Request(NamedTuple):
    """One rollout that is to be sampled, with its own random stream."""

    prompt_ids: list[int]
    canvas_end: int
    key: Key
    sample: int
    rng: np.random.Generator
    max_new_tokens: int
    turn: int

    @property
    def episode(self) -> tuple[Key, int]:
        """What all turns of one episode have in common."""
        return self.key, self.sample


Follow = Callable[[Sequence[Request], Sequence[Rollout]], Sequence[Request | None]]
"""Takes some episodes' latest turns, and returns the request for each one's next, or None where it has ended."""


def take_turns(
    decode: Callable[[Sequence[Request], int], list[Rollout]],
    requests: Sequence[Request],
    group_size: int,
    follow: Follow | None,
) -> list[list[Rollout]]:
    """Returns the turns of each request's episode. The episodes that are still going are decoded together."""
    turns: list[list[Rollout]] = [[] for _ in requests]
    going = dict(enumerate(requests))
    while True:
        rollouts = decode(latest := list(going.values()), group_size)
        for index, rollout in zip(going, rollouts, strict=True):
            turns[index].append(rollout)
        following = zip(going, follow(latest, rollouts), strict=True) if follow else ()
        going, group_size = {index: request for index, request in following if request}, 1
        if not going:
            return turns


class Started(NamedTuple):
    """Holds the episodes that a sampler has begun to draw."""

    turns: Future[list[list[Rollout]]]
    finish: Callable[[], None]
    """Waits for every rank's rollouts, and deletes the weights' copy. Call it on each rank's main thread."""


@dataclass
class Sampler:
    """Turns prompts into rollouts. A subclass implements `decode`."""

    model: DiffusionLM
    config: BaseSamplingConfig
    max_over_ranks: Callable[[int], int] | None = None
    """Agrees on a number of passes between ranks, if sharded weights make them all run as many."""
    grouped: bool = False
    """Whether a prompt's samples will be compared with each other. They must then share all unscored noise."""

    def __post_init__(self) -> None:
        self.spec = self.model.spec
        check_sampling(self.config, self.spec, self.model.is_encoder)
        self.block_size = block_size_for(self.spec, self.config.block_size)
        if self.config.stop and self.model.tokenizer is None:
            raise UserError("sampling.stop needs a tokenizer, and this model has none. Remove it.")

    def sample(self, prompts: Sequence[list[int]], keys: Sequence[Key], samples: int) -> list[Rollout]:
        """Draws `samples` rollouts for each prompt, from the random streams of its key. They are prompt-major."""
        return [only for (only,) in self.sample_turns(self.requests(prompts, keys, samples), samples)]

    @torch.no_grad()
    def sample_turns(
        self, requests: Sequence[Request], group_size: int, follow: Follow | None = None
    ) -> list[list[Rollout]]:
        """Draws each request's rollout, and then those that `follow` asks for. Call it on every rank."""
        model, config = self.model, self.config
        # Sharded weights are gathered by the modules' hooks, and a compiled step or a server fuses by itself.
        freezes = not (self.max_over_ranks or config.compile or config.section.is_remote)
        weights = model.with_frozen_weights() if freezes else nullcontext()
        with model.without_dropout(), model.without_checkpointing(), weights:
            return self.decode_turns(requests, group_size, follow)

    def start(self, requests: Sequence[Request], group_size: int, follow: Follow | None) -> Started:
        """Begins to sample. A remote sampler returns at once, and any other only when it is done."""
        return Started(already(self.sample_turns(requests, group_size, follow)), lambda: None)

    def request(self, prompt: list[int], key: Key, sample: int, turn: int = 0, limit: int | None = None) -> Request:
        """Asks for one turn of one sample, of at most `limit` tokens if that is below `max_new_tokens`."""
        length = min(self.config.max_new_tokens, limit or self.config.max_new_tokens)
        rng = generator("rollout", key, in_turn(sample, turn))
        return Request(prompt, self.canvas_end(len(prompt), length), key, sample, rng, length, turn)

    def requests(self, prompts: Sequence[list[int]], keys: Sequence[Key], samples: int) -> list[Request]:
        pairs = zip(prompts, keys, strict=True)
        return [self.request(prompt, key, sample) for prompt, key in pairs for sample in range(samples)]

    def decode_turns(self, requests: Sequence[Request], group_size: int, follow: Follow | None) -> list[list[Rollout]]:
        """Decodes all turns. A subclass overrides it to keep something from one turn to the next."""
        return take_turns(self.decode, requests, group_size, follow)

    def decode(self, requests: Sequence[Request], group_size: int) -> list[Rollout]:
        """Returns a rollout for each request."""
        raise NotImplementedError

    @property
    def steps_to_next_block(self) -> int:
        """The passes that a dry run makes, on a model that gives only zeros, before the next block opens."""
        return self.config.steps_per_block or self.block_size

    def with_largest_record(self, rollout: Rollout) -> Rollout:
        """Adds to a dry run's made-up rollout whatever else this sampler's estimators need."""
        return rollout

    def room_after(self, prompt_length: int) -> int:
        """Counts the tokens that the model has positions for after a prompt of this length."""
        limit = self.model.max_positions
        if self.spec.block_causal:
            limit -= (limit - self.spec.origin(prompt_length)) % self.block_size
        return limit - prompt_length

    def canvas_end(self, prompt_length: int, max_new_tokens: int | None = None) -> int:
        """Returns the first position that a response to a prompt of this length cannot fill."""
        end = prompt_length + (max_new_tokens or self.config.max_new_tokens)
        if self.spec.block_causal:
            end = self.spec.block_end(prompt_length, self.block_size, end - 1)
        self.model.check_length(end)
        return end

    def text_of(self, ids: Sequence[int]) -> str:
        """Decodes all but the tokens that stand for no text. Other special tokens stay, since a task may use them."""
        if (tokenizer := self.model.tokenizer) is None:
            return ""
        return tokenizer.decode([token for token in ids if token not in self._hidden], skip_special_tokens=False)

    @cached_property
    def _hidden(self) -> set[int | None]:
        tokenizer = self.model.tokenizer
        return {*self.spec.stop_ids, self.spec.mask_id, tokenizer.pad_token_id, tokenizer.unk_token_id}

    def _stop_text_end(self, text: str) -> int | None:
        """Returns where the first of the stop texts ends in `text`, if it holds one."""
        return min((text.index(stop) + len(stop) for stop in self.config.stop or () if stop in text), default=None)

    def _has_stop_text(self, ids: Sequence[int]) -> bool:
        return self._stop_text_end(self.text_of(ids)) is not None

    def has_stopped(self, ids: Sequence[int], fresh: int) -> bool:
        """Tells whether a response of whole blocks ends here. All but its `fresh` last tokens have been tried."""
        if self.config.stop_at_eos and not set(self.spec.stop_ids).isdisjoint(ids[-fresh:]):
            return True
        if not self.config.stop:
            return False
        # The tail spares decoding all of it. A token spells at least a byte, and a decoder may drop a leading space.
        before = max(len(stop.encode()) for stop in self.config.stop) + 1
        tail = [token for token in ids[:-fresh] if token not in self._hidden][-before:] + list(ids[-fresh:])
        return self._has_stop_text(tail) and self._has_stop_text(ids)

    def _completion(self, ids: list[int]) -> tuple[list[int], str, bool]:
        """Cuts a response at its first stop token or stop text. Returns the ids, the text, and whether it has one."""
        stops = [index for index, token in enumerate(ids) if token in self.spec.stop_ids and self.config.stop_at_eos]
        ids = ids[: stops[0] + 1] if stops else ids
        text = self.text_of(ids)
        if (end := self._stop_text_end(text)) is None:
            return ids, text, bool(stops)
        length = bisect_left(range(len(ids)), True, key=lambda count: self._has_stop_text(ids[:count]))
        return ids[:length], text[:end], True

    def make_rollout(
        self,
        request: Request,
        ids: list[int],
        steps: list[int],
        log_probs: list[float],
        passes: int,
        entropies: Sequence[float] = (),
        confidences: Sequence[float] = (),
    ) -> Rollout:
        """Builds the rollout of a decoded response, which may go on after its completion."""
        if not np.isfinite(log_probs).all():
            raise UserError("The model's logits are not finite. Check its weights, or lower training.learning_rate.")
        completion, text, stopped = self._completion(ids[: request.max_new_tokens])
        threshold = self.config.threshold
        return Rollout(
            prompt_ids=list(request.prompt_ids),
            completion_ids=completion,
            text=text,
            truncated=not stopped,
            response_ids=ids,
            reveal_steps=steps,
            log_probs=log_probs,
            block_size=self.block_size,
            canvas_length=request.canvas_end - len(request.prompt_ids),
            passes=passes,
            entropies=list(entropies),
            fallbacks=[] if threshold is None else (np.array(confidences, np.float32) <= threshold).tolist(),
        )


def make_sampler(
    model: DiffusionLM,
    config: BaseSamplingConfig,
    max_over_ranks: Callable[[int], int] | None = None,
    grouped: bool = False,
) -> Sampler:
    """Builds the sampler that a `sampling` section asks for."""
    config = config.for_model(model.spec)
    return resolve_name(config.section.sampler)(model, config, max_over_ranks, grouped)
