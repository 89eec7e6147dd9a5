"""Works out the `DiffusionSpec` of a model that is being loaded."""

from pathlib import Path

import transformers
from transformers import PreTrainedTokenizerBase

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.families import MASKED_TYPES, Config, Family, named_classes
from rl_dlm.models.checkpoints.files import read_json
from rl_dlm.models.checkpoints.tokenizer import declared_ids
from rl_dlm.models.config import ModelConfig
from rl_dlm.models.spec import Attention, BlockOrigin, DiffusionSpec

# Chat models end a reply with one of these, which most configs leave out.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|role_end|>", "<turn|>")
_TEXT_END = "<|endoftext|>"
_BLOCK_KEYS = ("block_size", "bd_size", "canvas_length")


def _ids(config: Config, key: str) -> list[int]:
    value = config.get(key)
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(token_id, int) and token_id >= 0 for token_id in ids):
        raise UserError(f"{key} in config.json or generation_config.json is {value!r}. Write ids as whole numbers.")
    return ids


class _Tokens:
    """Finds the ids of the mask token and the stop tokens in a checkpoint's tokenizer and configs."""

    def __init__(self, folder: Path | None, config: Config, family: Family, tokenizer: PreTrainedTokenizerBase) -> None:
        self.family, self.tokenizer = family, tokenizer
        self.configs = (read_json(folder / "generation_config.json", optional=True) if folder else {}, config)
        # Where the files spell one id in two ways, as SDAR's do, the declared id is the trained one.
        self.vocabulary = tokenizer.get_vocab() | (declared_ids(folder) if folder else {})
        self.template = str(tokenizer.chat_template or "")

    def named(self, token: str | int, key: str) -> int:
        if isinstance(token, int):
            return token
        if token not in self.vocabulary:
            raise UserError(f"`{key}`: {token!r} is not a single token of this model's tokenizer.{self._unused()}")
        return self.vocabulary[token]

    def _known(self, *tokens: str | None) -> list[int]:
        return [self.vocabulary[token] for token in tokens if token in self.vocabulary]

    def _configured(self, key: str) -> list[int]:
        return [token_id for config in self.configs for token_id in _ids(config, key)]

    def _unused(self) -> str:
        roles = {*self.tokenizer.special_tokens_map.values(), *_TURN_ENDS, _TEXT_END}
        added = self.tokenizer.added_tokens_decoder.values()
        unused = [t.content for t in added if t.special and t.content not in roles and t.content not in self.template]
        return f" Special tokens that this model's prompts do not use: {', '.join(unused[-5:])}" if unused else ""

    def mask_id(self) -> int:
        ids = self._configured("mask_token_id") + self._known(self.tokenizer.mask_token, self.family.mask_token)
        if not ids:
            raise UserError(
                "This model's files name no mask token. Set `mask_token` (model.mask_token in a recipe) to a token, "
                f"or an id, that your text never holds.{self._unused()}"
            )
        return ids[0]

    def stop_ids(self) -> list[int]:
        ids = self._known(*(token for token in _TURN_ENDS if token in self.template), self.tokenizer.eos_token)
        ids += self._configured("eos_token_id")
        if self.family.published:
            ids += self._known(_TEXT_END, *_TURN_ENDS)
        ids = ids or self._known(self.tokenizer.sep_token)
        if not ids:
            raise UserError("This model's files name no end token. Set `stop_tokens` (model.stop_tokens in a recipe).")
        return ids


def _special_ids(
    settings: ModelConfig, saved: DiffusionSpec | None, tokens: _Tokens, reads_masks: bool
) -> tuple[int | None, tuple[int, ...]]:
    if tokens.family.uniform_noise or not reads_masks:
        mask_id = None
    elif settings.mask_token is not None:
        mask_id = tokens.named(settings.mask_token, "mask_token")
    else:
        mask_id = saved.mask_id if saved else tokens.mask_id()
    if settings.stop_tokens:
        stop_ids = [tokens.named(token, "stop_tokens") for token in settings.stop_tokens]
    else:
        stop_ids = list(saved.stop_ids) if saved else tokens.stop_ids()
    return mask_id, tuple(dict.fromkeys(stop_ids))


def _refuse_unknown_code(settings: ModelConfig, config: Config) -> None:
    """Refuses to guess what a stock model type does, if the config says that other code runs it."""
    if settings.attention is not None and settings.logit_shift is not None:
        return
    classes = named_classes(config)
    unknown = classes if config.get("auto_map") else {name for name in classes if not hasattr(transformers, name)}
    if unknown:
        raise UserError(
            f"{settings.name} names modelling code that rl-dlm does not know ({', '.join(sorted(unknown))}), and would "
            f"run as a stock {config['model_type']}. If that is its network, read from its code how it attends and "
            "whether position i - 1 predicts token i. Then set `attention` and `logit_shift` (model.attention in a "
            "recipe, and so on)."
        )


def _refuse_misfits(settings: ModelConfig, family: Family, attention: Attention, logit_shift: bool) -> None:
    if family.uniform_noise and (attention != family.attention or settings.mask_token is not None):
        raise UserError(
            f"{family.name} denoises uniform noise, with its own attention. Remove `attention` and `mask_token`."
        )
    if attention == "causal_prefix" and logit_shift:
        raise UserError(
            "Under causal_prefix attention a block's own tokens are not shifted. Set `logit_shift` to false."
        )


def describe(
    settings: ModelConfig,
    saved: DiffusionSpec | None,
    folder: Path | None,
    config: Config,
    family: Family,
    tokenizer: PreTrainedTokenizerBase | None,
    vocab_size: int,
    as_teacher: bool = False,
) -> DiffusionSpec:
    """Builds and checks the spec. The user's `settings` win over the `saved` spec, which wins over the other files.

    A plain causal LM that is loaded `as_teacher` stays causal, unless the settings make a diffusion model of it.
    """
    if not (saved or family.published or family.architecture):
        _refuse_unknown_code(settings, config)
    converts = settings.model_dump(include={"attention", "block_size", "logit_shift", "mask_token"}, exclude_none=True)
    if stays_causal := as_teacher and not (saved or converts or family.attention or family.published):
        settings = settings.model_copy(update={"attention": "block_causal", "block_size": 1})
    attention = settings.attention or (saved.attention if saved else family.attention)
    if attention is None:
        raise UserError(
            f"The files of {settings.name} ({family.name}) do not say how it attends as a diffusion model. Set "
            "`attention` (model.attention in a recipe) to block_causal or bidirectional."
        )
    block_size = settings.block_size or (saved.block_size if saved else None)
    origin: BlockOrigin = "prompt_end"
    if attention != "bidirectional":
        if config["model_type"] in MASKED_TYPES:
            raise UserError("A masked LM can only be bidirectional. Remove `attention`, or start from a causal LM.")
        block_size = block_size or next(filter(None, map(config.get, _BLOCK_KEYS)), family.block_size)
        if block_size is None:
            raise UserError("Block-causal attention needs `block_size` (model.block_size in a recipe), such as 4.")
    if attention == "block_causal":
        inherited = saved.block_origin if saved and saved.attention == attention else "sequence_start"
        origin = settings.block_origin or inherited
    elif settings.block_origin == "sequence_start":
        raise UserError(f"A {attention} model's blocks start at the prompt's end. Remove `block_origin`.")

    if tokenizer is not None:
        mask_id, stop_ids = _special_ids(settings, saved, _Tokens(folder, config, family, tokenizer), not stays_causal)
    elif saved and settings.mask_token is None and settings.stop_tokens is None:
        mask_id, stop_ids = saved.mask_id, saved.stop_ids
    else:
        raise UserError(f"{settings.name} has no tokenizer, so `mask_token` and `stop_tokens` cannot be set.")
    for key, ids in (("mask_token", (mask_id or 0,)), ("stop_tokens", stop_ids)):
        if max(ids) >= vocab_size:
            raise UserError(f"Token id {max(ids)} is past the model's {vocab_size} embeddings. Set another `{key}`.")
    if mask_id in stop_ids:
        raise UserError(f"The mask token (id {mask_id}) also ends a reply. Set another `mask_token`.")

    default_shift = saved.logit_shift if saved else family.logit_shift
    logit_shift = default_shift if settings.logit_shift is None else settings.logit_shift
    _refuse_misfits(settings, family, attention, logit_shift)
    if attention == "causal_prefix":
        from_prefix = not family.uniform_noise
    else:
        habit = family.first_token_from_prefix or bool(saved and saved.first_token_from_prefix)
        from_prefix = habit and logit_shift and attention == "block_causal"
    return DiffusionSpec(
        attention=attention,
        block_size=block_size,
        block_origin=origin,
        logit_shift=logit_shift,
        mask_id=mask_id,
        stop_ids=stop_ids,
        first_token_from_prefix=from_prefix,
        noise_tokens=vocab_size if family.uniform_noise else None,
    )
