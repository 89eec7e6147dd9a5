"""The `reward_model` reward: a sequence classifier's logit for the prompt and its completion, as in TRL.

torch and transformers are imported when it is first used.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import inf, isfinite
from pathlib import Path
from typing import Any

from rl_dlm.errors import RewardError, excerpt, suggest

from .base import Failure, Outcome, Reward, RewardInputs, Score
from .cells import Row
from .config import RewardModelOptions


def _with_earlier_turns(row: Row, messages: list[Any] | None) -> Row:
    """Adds to the prompt all of an episode's messages but the last, which is graded as the reply to them."""
    if not messages or len(messages) == 1:
        return row
    prompt = row["prompt"] if isinstance(row["prompt"], list) else [{"role": "user", "content": row["prompt"]}]
    return row | {"prompt": [*prompt, *messages[:-1]]}


class RewardModel(Reward):
    name = "reward_model"

    def __init__(self, options: RewardModelOptions) -> None:
        self._options, self._by_name = options, isinstance(options.model, str)
        self._source: str = options.model if self._by_name else options.model.config.name_or_path
        self._model: Any = None

    @contextmanager
    def _reading(self, what: str, advice: str = "Name a sequence classifier's folder or hub id.") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub, transformers, tokenizers and safetensors each raise their own kinds
            cause = str(error).partition("\n")[0]
            raise RewardError(
                f"Cannot load the {what} of the reward model {self._source!r}: {cause} {advice}"
            ) from error

    @cached_property
    def _config(self) -> Any:
        if not self._by_name:
            return self._options.model.config
        from transformers import AutoConfig

        if Path(self._source, "adapter_config.json").exists():
            raise RewardError(
                f"The reward model {self._source} is an adapter. Load it with peft, and save what merge_and_unload() "
                "returns, or pass the loaded model in reward_funcs."
            )
        with self._reading("config"):
            config = AutoConfig.from_pretrained(self._source, revision=self._options.revision, trust_remote_code=False)
        if config.architectures and not any("SequenceClassification" in name for name in config.architectures):
            raise RewardError(
                f"The reward model {self._source} is a {config.architectures[0]}, so its score would come from a "
                "random head. Name a sequence classifier, or call this model from a reward function of your own."
            )
        return config

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = self._options.tokenizer
        if tokenizer is None or isinstance(tokenizer, str):
            from transformers import AutoTokenizer

            revision = None if tokenizer else self._options.revision
            with self._reading("tokenizer", "Give it as the option `tokenizer`, or in reward_processing_classes."):
                tokenizer = AutoTokenizer.from_pretrained(
                    tokenizer or self._source, revision=revision, trust_remote_code=False
                )
                if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # what transformers makes of no files
                    raise ValueError("it has no vocabulary.")
        if tokenizer.pad_token_id is None and tokenizer.eos_token_id is None:
            raise RewardError(f"The tokenizer of the reward model {self._source} has no pad or eos token. Set one.")
        return tokenizer

    @cached_property
    def _label(self) -> int:
        """The index of the logit that is paid."""
        label, names = self._options.label, self._config.id2label
        if label is None and len(names) > 1:
            raise RewardError(
                f"The reward model {self._source} has {len(names)} logits, {excerpt(list(names.values()))}. "
                "Set the option `label` to the one to pay."
            )
        if label is None:
            return 0
        for index, name in names.items():
            if label in (index, name):
                return index
        raise RewardError(f"The reward model has no label {label!r}.{suggest(str(label), names.values())}")

    @property
    def _pad_id(self) -> int:
        tokenizer = self._tokenizer
        return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    @property
    def _max_tokens(self) -> float:
        config = self._config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or inf
        # RoBERTa reserves two positions, and its tokenizer knows. A decoder's tokenizer often has a stale limit.
        return min(positions, self._tokenizer.model_max_length) if self._tokenizer.cls_token else positions

    def check(self, rows: Sequence[Row], each_row: bool) -> list[bool]:
        _ = self._label  # refused here, before any weights load
        if self._options.include_prompt and rows and not any("prompt" in row for row in rows):
            raise RewardError(
                "The reward model reads a prompt and its completion, but the rows have no `prompt`. Map that column, "
                "or set the option include_prompt=false."
            )
        chats = [not isinstance(row.get("prompt") or "", str) for row in rows]
        for row in dict(zip(chats, rows, strict=True)).values():  # one of each kind
            self._encode(row, "")
        return [True] * len(rows)

    def load(self, device: Any, dtype: Any) -> None:
        import torch

        options = self._options
        dtype = dtype if options.dtype == "auto" else getattr(torch, options.dtype)
        if not self._by_name:
            model = options.model if options.dtype == "auto" else options.model.to(dtype)
        else:
            model = self._from_files(dtype, weightless=device.type == "meta")
        config = model.config.get_text_config()
        config.pad_token_id, config.use_cache = self._pad_id, False  # a decoder pools at its last other token
        self.weight_bytes = 0 if options.device else sum(parameter.nbytes for parameter in model.parameters())
        try:
            self._model = model.eval().to(options.device or device) if device.type != "meta" else None
        except (RuntimeError, AssertionError) as error:
            raise RewardError(
                f"Cannot put the reward model on {options.device or device}: {error}. Set its option `device`."
            ) from error

    def _from_files(self, dtype: Any, weightless: bool) -> Any:
        import torch
        from transformers import AutoModelForSequenceClassification as Classifier

        config = self._config
        with self._reading("weights"):
            if weightless:
                with torch.device("meta"):
                    return Classifier.from_config(config, dtype=dtype)
            model, found = Classifier.from_pretrained(
                self._source, config=config, revision=self._options.revision, dtype=dtype, output_loading_info=True
            )
            if found["missing_keys"]:
                raise ValueError(f"its files lack {excerpt(sorted(found['missing_keys']))}, which would be random.")
        return model

    def _text(self, row: Row, completion: str) -> tuple[str, bool]:
        """Returns what the classifier reads, and whether its chat template has rendered that."""
        prompt = (row.get("prompt") or "") if self._options.include_prompt else ""
        if not isinstance(prompt, list):
            if self._options.chat is None and self._options.include_prompt and self._tokenizer.chat_template:
                raise RewardError(
                    f"The prompts are plain text, but the reward model {self._source} has a chat template. Set the "
                    "option chat=true if it was trained on chats, or chat=false to join prompt and completion."
                )
            if not self._options.chat:
                return f"{prompt}{completion}", False
            prompt = [{"role": "user", "content": str(prompt)}]
        if not isinstance(prompt[0], Mapping):
            raise RewardError(
                "A reward model reads text, but the prompts are ids. Set the option include_prompt=false."
            )
        if self._tokenizer.chat_template is None:
            raise RewardError(
                f"The prompts are chats, but the reward model {self._source} has no chat template. Use plain prompts, "
                "or set the option include_prompt=false."
            )
        try:
            prefilled = prompt[-1]["role"] == "assistant"
            *earlier, reply = prompt if prefilled else [*prompt, {"role": "assistant", "content": ""}]
            chat = [*earlier, {**reply, "content": reply["content"] + completion}]
            return self._tokenizer.apply_chat_template(chat, tokenize=False), True
        except Exception as error:  # a template raises what it likes
            raise RewardError(f"The reward model's chat template refuses {excerpt(prompt)}: {error!r}") from None

    def _encode(self, row: Row, completion: str) -> list[int]:
        options, (text, rendered) = self._options, self._text(row, completion)
        if (special := options.add_special_tokens) is None:
            # An encoder pools at its [CLS], which a template writes itself. A decoder gets none, as in TRL.
            special = bool(self._tokenizer.cls_token) and not rendered
        encoded = self._tokenizer(text, add_special_tokens=special, return_special_tokens_mask=True, verbose=False)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        if options.truncate and (excess := len(ids) - self._max_tokens) > 0:
            start = added.index(0)  # what the tokenizer has put before the text stays
            ids = ids[:start] + ids[start + int(excess) :]
        return ids or [self._pad_id]

    def start(self, inputs: RewardInputs) -> Callable[[], list[Outcome]]:
        return lambda: self._grade(inputs)

    def _grade(self, inputs: RewardInputs) -> list[Outcome]:
        import torch

        if self._model is None:
            on_gpu = torch.cuda.is_available() and self._options.device != "cpu"
            self.load(torch.device("cuda" if on_gpu else "cpu"), torch.bfloat16 if on_gpu else torch.float32)
        rows = (_with_earlier_turns(row, inputs.messages_of(index)) for index, row in enumerate(inputs.rows))
        texts = [tuple(self._encode(row, text)) for row, text in zip(rows, inputs.texts, strict=True)]
        # Texts of like length share a batch, and equal ones get exactly equal rewards.
        fitting = sorted({ids for ids in texts if len(ids) <= self._max_tokens}, key=lambda ids: (len(ids), ids))
        logits: dict[tuple[int, ...], float] = {}
        for first in range(0, len(fitting), self._options.batch_size):
            batch = fitting[first : first + self._options.batch_size]
            logits.update(zip(batch, self._logits(batch), strict=True))
        return [self._outcome(logits.get(ids), len(ids)) for ids in texts]

    def _logits(self, batch: Sequence[tuple[int, ...]]) -> list[float]:
        import torch

        longest, device = len(batch[-1]), self._model.device
        ids = torch.tensor([[*each, *[self._pad_id] * (longest - len(each))] for each in batch])
        mask = torch.arange(longest) < torch.tensor([len(each) for each in batch])[:, None]
        try:
            with torch.no_grad():
                output = self._model(input_ids=ids.to(device), attention_mask=mask.long().to(device))
            return output.logits.reshape(len(batch), self._config.num_labels)[:, self._label].float().tolist()
        except (RuntimeError, IndexError, ValueError) as error:
            raise RewardError(
                f"The reward model {self._source} failed on {len(batch)} texts of up to {longest} tokens: {error}. "
                "It must be a sequence classifier, with its own tokenizer. For lack of memory, lower its batch_size."
            ) from error

    def _outcome(self, logit: float | None, tokens: int) -> Outcome:
        if logit is None:
            return Failure(
                f"the text has {tokens:,} tokens, and the model takes {self._max_tokens:,}. "
                "The option truncate=true keeps its end."
            )
        return Score(logit) if isfinite(logit) else Failure(f"its logit is {logit}. Try the option dtype=float32.")
