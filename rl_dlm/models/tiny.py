"""Builds the model for `model.name: tiny`: random weights, and a vocabulary made from its training text."""

import re
from collections.abc import Iterable

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from rl_dlm.errors import UserError
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.spec import Attention, DiffusionSpec

STOP, MASK, UNKNOWN = "<stop>", "<mask>", "<unknown>"
PIECE = r" ?[A-Za-z]+| ?[.,;:!?]|[\s\S]"  # a word or punctuation mark with the space before it, or any one character
MAX_WORDS = 5000


def tiny_tokenizer(texts: Iterable[str] = ()) -> PreTrainedTokenizerFast:
    """Builds a word-level tokenizer from the words and characters of `texts`, the digits and three special tokens."""
    words = sorted({word for text in texts for word in re.findall(PIECE, text)})
    if len(words) > MAX_WORDS:
        raise UserError(f"The tiny model takes {MAX_WORDS:,} distinct words, not {len(words):,}. Name a real model.")
    tokens = dict.fromkeys([*"0123456789", STOP, MASK, UNKNOWN, *words])
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, UNKNOWN))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex(PIECE), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=STOP, mask_token=MASK, unk_token=UNKNOWN)


def tiny_model(
    tokenizer: PreTrainedTokenizerFast, seed: int, attention: Attention, block_size: int, positions: int
) -> DiffusionLM:
    """Builds a small GPT-2 with random weights. Its learned positions suit tasks where each place has a fixed role."""
    vocabulary = tokenizer.get_vocab()
    config = GPT2Config(
        vocab_size=len(vocabulary),
        n_positions=positions,
        n_embd=96,
        n_layer=3,
        n_head=4,
        n_inner=192,
        activation_function="gelu",
        initializer_range=0.06,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=vocabulary[STOP],
        tie_word_embeddings=False,
    )
    spec = DiffusionSpec(
        attention=attention,
        block_size=block_size,
        block_origin="sequence_start" if attention == "block_causal" else "prompt_end",
        logit_shift=False,
        first_token_from_prefix=attention == "causal_prefix",
        mask_id=vocabulary[MASK],
        stop_ids=(vocabulary[STOP],),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # transformers draws from the global generator
        return DiffusionLM(GPT2LMHeadModel(config), tokenizer, spec).eval()
