"""Our models as a model of EleutherAI's lm-eval. Importing this module registers it there, as `rl-dlm`."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Self

import lm_eval.models  # noqa: F401 (lm-eval loads its own models only while the registry is empty)
import torch
import xxhash
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from rl_dlm.distributed import ranks
from rl_dlm.distributed.process_group import join_to_evaluate, local_device
from rl_dlm.errors import UserError
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.evaluation.continuations import Continuation, ContinuationScorer
from rl_dlm.evaluation.lm_eval_config import read_arguments
from rl_dlm.models.checkpoints.load import choose_device, load_model
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.rollout.chat_template import ChatTemplate
from rl_dlm.rollout.config import check_cache
from rl_dlm.rollout.prompts import Rendered, encode_continuation, encode_prompts
from rl_dlm.rollout.sampler import make_sampler

_BATCHES_AT_ONCE = 8  # between two updates of the progress bar


@register_model("rl-dlm")
class DiffusionHarnessLM(TemplateLM):
    """Generates with our samplers, and takes likelihoods from our estimators.

    Randomness is keyed by lm-eval's seed for torch and by the document, so it does not depend on batches or ranks.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        arguments.pop("trust_remote_code", None)  # lm-eval's flag for data sets also lands here, and no model needs it
        self._settings = settings = read_arguments(arguments)
        self._seed, own, sampling = torch.initial_seed(), settings.own, settings.sampling({})
        self._device = local_device(choose_device(settings.model.device))
        join_to_evaluate(self._device)
        self._rank, self._world_size = ranks.rank(), ranks.world_size()
        self.model = model = load_model(**settings.model.model_dump(exclude={"device"}), device=self._device)
        if model.tokenizer is None:
            raise UserError(f"{settings.model.name} has no tokenizer, and lm-eval's tasks are text. Copy one into it.")
        make_sampler(model, sampling)  # refuses settings that do not suit the model
        check_cache("estimator.cache", own.estimator.cache, model.spec, model.is_encoder)
        self.tokenizer, self.max_length = model.tokenizer, own.max_length or model.max_positions
        if self.max_length > model.max_positions:
            raise UserError(f"--model_args: max_length is above the model's {model.max_positions:,} positions.")
        self._template, self._has_rendered = ChatTemplate(model.tokenizer, own.chat_template_kwargs), False
        scorer = Scorer(model, positions_per_pass=own.positions_per_pass)
        self._scorer = ContinuationScorer(scorer, own.estimator, sampling, own.mc_num)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        """Adds lm-eval's flags to the arguments. `auto` leaves a setting to us."""
        flags = {key: v for key, v in (additional_config or {}).items() if v and not str(v).startswith("auto")}
        if largest := flags.pop("max_batch_size", None):
            flags.setdefault("batch_size", largest)
        return cls(**flags | dict(arg_dict))

    @property
    def eot_token_id(self) -> int:
        return self.model.spec.stop_ids[0]

    @property
    def prefix_token_id(self) -> int:
        return self.tok_encode("")[-1]

    @property
    def tokenizer_name(self) -> str:
        """The key of lm-eval's cache of rendered requests."""
        variables = (f"{key}={value}" for key, value in self._template.variables.items())
        return "-".join([self._settings.model.name, *variables]).replace("/", "__")

    def _is_rendered(self, text: str) -> bool:
        """Tells whether a context came from the chat template, in this process or through lm-eval's cache."""
        return self._template.has_header(text) and (self._has_rendered or self._template.signs_in(text) == 2)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is False:
            return self.tokenizer.encode(string, add_special_tokens=False)
        return encode_prompts(self.tokenizer, [Rendered(string) if self._is_rendered(string) else string])[0]

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Keeps a header's closing newline in the context, where lm-eval would move it into the continuation."""
        if not self._is_rendered(context):
            return super()._encode_pair(context, continuation)
        kept = context.rstrip(" ")
        return encode_continuation(self.tokenizer, kept, context[len(kept) :] + continuation)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """lm-eval turns the generation prompt off just where a last assistant message is to be continued."""
        self._has_rendered = True
        return self._template.prompt(chat_history)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """lm-eval gathers only the ranks' counts of requests, and pads the shorter ones with repeats that it scores.

        Our ranks need not keep in step, so each reports that all have its own count.
        """
        return tensor.repeat(self.world_size)

    def gather_object(self, obj: Any, dst: int = 0) -> list[Any]:
        return ranks.gather(obj)

    def barrier(self) -> None:
        ranks.barrier()

    def _fitting(self, contexts: Sequence[list[int]], following: Sequence[int]) -> list[list[int]]:
        """Refuses a context that leaves no room for so many tokens, or with `max_length` cuts its start off."""
        block = self.model.spec.block_size if self.model.spec.block_causal else None
        limit = self.max_length - (block - 1 if block else 0)  # a sampler finishes its last block
        if max(following, default=0) >= limit:
            raise UserError(
                f"{max(following):,} new tokens, in whole blocks, leave no room for a context in {self.max_length:,} "
                "positions. Raise max_length, or lower max_new_tokens."
            )
        kept = [context[length - limit :] for context, length in zip(contexts, following, strict=True)]
        if kept != list(contexts) and self._settings.own.max_length is None:
            raise UserError(
                f"A context of {max(map(len, contexts)):,} tokens and its reply exceed the model's {self.max_length:,} "
                f"positions. Use fewer shots, or add max_length={self.max_length} to --model_args to cut its start off."
            )
        return kept

    def _progress(self, items: Any, total: int, name: str) -> Any:
        return tqdm(items, name, total, disable=self.rank > 0)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        contexts = self._fitting([context for _, context, _ in requests], [len(ids) for *_, ids in requests])
        # The choices of a question draw the same random numbers, so that part of their noise cancels.
        given = [
            Continuation(context, ids, (self._seed, 0, xxhash.xxh32_intdigest(texts[0].encode())))
            for context, (texts, _, ids) in zip(contexts, requests, strict=True)
        ]
        scores = list(self._progress(self._scorer.log_likelihoods(given), len(given), "Scoring"))
        greedy = self._scorer.are_greedy(given) if self._settings.own.check_greedy else [False] * len(given)
        return list(zip(scores, greedy, strict=True))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Scores whole texts in lm-eval's windows. With an ELBO, the perplexities from this are upper bounds."""
        totals = []
        for request in self._progress(requests, len(requests), "Scoring"):
            ids, key = self.tok_encode(request.args[0], add_special_tokens=False), (self._seed, 0, request.doc_id or 0)
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length - 1, context_len=1)
            given = [Continuation(context, text, key) for context, text in map(make_disjoint_window, windows)]
            totals.append(float(sum(self._scorer.log_likelihoods(given))))
        return totals

    def _sampling_of(self, generation_kwargs: dict[str, Any]) -> tuple[SamplingConfig, list[str]]:
        """Returns a task's sampler and its stop strings. It is greedy unless the task asks to sample."""
        keys = dict(normalize_gen_kwargs(generation_kwargs, self._settings.base.max_new_tokens))
        keys = {"temperature": float(keys.pop("do_sample")), "max_new_tokens": keys.pop("max_gen_toks")} | keys
        keys = {
            key: value
            for key, value in keys.items()
            if (key, value) not in (("top_k", 0), ("top_k", -1), ("num_beams", 1))
        }
        until = [stop for stop in keys.pop("until") if stop]
        return self._settings.sampling(keys), until

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        # A task's repeats arrive as equal requests, which become the samples of one prompt.
        repeats: dict[Any, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            context, settings = request.args[:2]
            repeats[json.dumps(settings, sort_keys=True), request.task_name, request.doc_id, context].append(index)
        alike: dict[tuple[str, int], list[list[int]]] = defaultdict(list)
        for (settings, *_), indices in repeats.items():
            alike[settings, len(indices)].append(indices)
        texts = [""] * len(requests)
        with self._progress(None, len(requests), "Generating") as progress:
            for (settings, samples), groups in alike.items():
                sampling, until = self._sampling_of(json.loads(settings))
                size = max(1, _BATCHES_AT_ONCE * sampling.batch_size // samples)
                for part in (groups[first : first + size] for first in range(0, len(groups), size)):
                    written = self._generate([requests[indices[0]] for indices in part], sampling, samples)
                    for index, text in zip(chain(*part), written, strict=True):
                        texts[index] = postprocess_generated_text(text, until, None)
                        self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
                    progress.update(len(written))
        return texts

    def _generate(self, requests: Sequence[Instance], sampling: SamplingConfig, samples: int) -> list[str]:
        contexts = [self.tok_encode(request.args[0]) for request in requests]
        prompts = self._fitting(contexts, [sampling.max_new_tokens] * len(contexts))
        keys = [(self._seed, 0, request.doc_id or 0) for request in requests]
        return [rollout.text for rollout in make_sampler(self.model, sampling).sample(prompts, keys, samples)]
