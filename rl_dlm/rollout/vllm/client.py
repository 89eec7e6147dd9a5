"""Samples rollouts on a vLLM server, which is sent the model's weights before each batch."""

import json
import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener
from urllib.request import Request as HttpRequest

import torch.distributed as dist

from rl_dlm.background import in_background
from rl_dlm.distributed import ranks
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.for_vllm import require_servable, write_merged_weights
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.randomness import in_turn
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import Follow, Request, Sampler, Started, take_turns
from rl_dlm.rollout.vllm.key import HEADER, KEY_VARIABLE, key_for
from rl_dlm.rollout.vllm.protocol import ARGUMENT, RULES, Extras, cached_length, shape_of

logger = logging.getLogger(__name__)


class StaleRollout(OSError):
    """The server sampled from other weights than it was sent: it has restarted, or another run is using it."""


def _meet_unless_dropped(kind: type[BaseException] | None, *_: object) -> None:
    """Waits for the other ranks, but not as a batch that was started ahead is collected as garbage."""
    if kind is not GeneratorExit:
        dist.barrier()


class VllmSampler(Sampler):
    def __post_init__(self) -> None:
        super().__post_init__()
        require_servable(self.model)
        self.server = self.config.vllm

    def canvas_end(self, prompt_length: int, max_new_tokens: int | None = None) -> int:
        if cached_length(prompt_length, self.block_size, self.spec.logit_shift) <= 0:
            raise UserError(
                f"vLLM needs prompts longer than a block of {self.block_size}, and one has {prompt_length} tokens."
            )
        return super().canvas_end(prompt_length, max_new_tokens)

    def decode_turns(self, requests: Sequence[Request], group_size: int, follow: Follow | None) -> list[list[Rollout]]:
        with self._published() as weights:
            return self._turns(requests, follow, *weights)

    def start(self, requests: Sequence[Request], group_size: int, follow: Follow | None) -> Started:
        """Writes the weights as they are now, and then samples from them in the background."""
        stack = ExitStack()
        turns = in_background(partial(self._turns, requests, follow, *stack.enter_context(self._published())))

        def finish() -> None:
            with stack:
                turns.result()

        return Started(turns, finish)

    def _turns(self, first: Sequence[Request], follow: Follow | None, folder: str, version: str) -> list[list[Rollout]]:
        return take_turns(lambda requests, _: self._with_retries(requests, folder, version), first, 1, follow)

    def _with_retries(self, requests: Sequence[Request], folder: str, version: str) -> list[Rollout]:
        for attempt in range(self.server.retries + 1):
            try:
                return self._attempt(requests, folder, version)
            except (OSError, HTTPException) as error:
                cause = f"{type(error).__name__}: {error}"
            if attempt < self.server.retries:
                logger.warning(
                    "vLLM failed (%s). Trying again in %g s.", cause, pause := self.server.pause * 2**attempt
                )
                time.sleep(pause)
        raise UserError(
            f"The vLLM server at {self.server.url} failed {self.server.retries + 1} times. The last: {cause}. "
            "Start it with `rl-dlm serve`, or raise sampling.vllm.timeout or sampling.vllm.retries."
        )

    @contextmanager
    def _published(self) -> Iterator[tuple[str, str]]:
        """Writes the weights for the server on rank 0, and keeps them until every rank has its rollouts."""
        with ExitStack() as stack:
            shared: list[Any] = [None, uuid.uuid4().hex, None]
            if ranks.rank() == 0:
                try:
                    shared[0] = stack.enter_context(TemporaryDirectory(prefix="rl-dlm-", dir=self.server.weights_dir))
                    write_merged_weights(self.model, Path(shared[0]))
                except Exception as error:  # safetensors reports a full disk in its own way
                    shared[2] = f"Cannot write the weights for vLLM: {error}. Set another sampling.vllm.weights_dir."
            if dist.is_initialized():
                dist.broadcast_object_list(shared)
                stack.push(_meet_unless_dropped)
            if shared[2]:
                raise UserError(shared[2])
            yield str(Path(shared[0]).absolute()), shared[1]

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        request = HttpRequest(
            self.server.url.rstrip("/") + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        request.add_unredirected_header(HEADER, key_for(self.server.url))
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=self.server.timeout) as reply:
                return json.loads(reply.read() or "null")
        except HTTPError as error:
            text = " ".join(error.read(500).decode(errors="replace").split())
            if error.code == HTTPStatus.UNAUTHORIZED:
                raise UserError(
                    f"The vLLM server at {self.server.url} refused this run's key. Start it as the same user on this "
                    f"machine, or give both the same {KEY_VARIABLE}."
                ) from None
            if error.code >= 500:
                raise OSError(f"{route} gave {error.code}: {text}") from None
            raise UserError(f"vLLM refused {route} ({error.code}): {text}. Was it started by `rl-dlm serve`?") from None
        except ValueError:
            raise UserError(
                f"{self.server.url} is no vLLM server: {route} gave no JSON. Set sampling.vllm.url."
            ) from None

    def _call(self, method: str, *arguments: str) -> Any:
        return self._post("/collective_rpc", {"method": f"rl_dlm_{method}", "args": arguments})["results"][0]

    def _attempt(self, requests: Sequence[Request], folder: str, version: str) -> list[Rollout]:
        served = self._call("describe")
        if DiffusionSpec(**served["spec"]) != self.spec or served["shape"] != shape_of(self.model.backbone.config):
            raise UserError(f"The vLLM server holds another model ({served}). Serve an export of this one.")
        if (longest := max((request.canvas_end for request in requests), default=0)) > served["max_model_len"]:
            raise UserError(f"A rollout takes {longest} positions. Serve with --max-model-len {longest} or more.")
        self._call("load", folder, version)
        if not any(request.turn for request in requests):  # later turns find their earlier blocks there
            self._post("/reset_prefix_cache", {})
        tags = [uuid.uuid4().hex for _ in requests]
        with ThreadPoolExecutor(self.config.batch_size) as pool:
            list(pool.map(self._complete, requests, tags, [version] * len(tags)))
        rollouts = []
        for request, record in zip(requests, self._call("collect", *tags), strict=True):
            if record is None or set(record["versions"]) != {version}:
                raise StaleRollout("a rollout did not come from the weights that were sent")
            rollouts.append(self._rollout(request, record))
        return rollouts

    def _rollout(self, request: Request, record: dict[str, Any]) -> Rollout:
        """Leaves out the blocks after a stop text. The server hears of that late, and may have gone on for a while."""
        given, size, passes = len(request.prompt_ids), self.block_size, record["passes"]
        ends = range(self.spec.first_block_start(given, size) + size - given, len(record["ids"]), size)
        end = next((end for end in ends if self.config.stop and self.has_stopped(record["ids"][:end], size)), None)
        ids, steps, log_probs, entropies = (record[name][:end] for name in ("ids", "steps", "log_probs", "entropies"))
        if end is not None:
            passes = max(steps) + 1 + ends.index(end) + 1  # each block takes one more, as it joins the cache
        return self.make_rollout(request, ids, steps, log_probs, passes, entropies)

    def _complete(self, request: Request, tag: str, version: str) -> None:
        config = self.config
        rules, sample = config.model_dump(include=RULES), in_turn(request.sample, request.turn)
        body = {
            "prompt": request.prompt_ids,
            "max_tokens": request.canvas_end - len(request.prompt_ids),
            "temperature": config.temperature,
            "top_p": config.top_p,
            "top_k": config.top_k or 0,
            "ignore_eos": True,
            "stop_token_ids": self.spec.stop_ids if config.stop_at_eos else [],
            "stop": list(config.stop or ()),
            "skip_special_tokens": False,
            # The reset can miss blocks that another rank's requests hold; salted ones never match older ones.
            "cache_salt": version,
            "vllm_xargs": {ARGUMENT: Extras(**rules, key=request.key, sample=sample, tag=tag).model_dump_json()},
        }
        self._post("/v1/completions", body)
