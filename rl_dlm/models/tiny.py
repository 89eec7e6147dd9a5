"""A tiny character-level model with random weights, for tasks made of digits."""

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.spec import Attention, DiffusionSpec

STOP, MASK, UNKNOWN = "<stop>", "<mask>", "<unknown>"


def tiny_model(seed: int, attention: Attention = "block_causal", layers: int = 3, width: int = 96) -> DiffusionLM:
    """GPT-2's class, for its learned positions: they suit tasks in which each place has a fixed role."""
    vocabulary = {token: index for index, token in enumerate([*"0123456789", STOP, MASK, UNKNOWN])}
    characters = Tokenizer(models.BPE(vocabulary, merges=[], unk_token=UNKNOWN))
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token=STOP, mask_token=MASK, unk_token=UNKNOWN)
    config = GPT2Config(
        vocab_size=len(vocabulary),
        n_positions=64,
        n_embd=width,
        n_layer=layers,
        n_head=4,
        n_inner=2 * width,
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
        block_size=4,
        block_origin="sequence_start" if attention == "block_causal" else "prompt_end",
        logit_shift=False,
        mask_id=vocabulary[MASK],
        stop_ids=(vocabulary[STOP],),
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)  # transformers draws from the global generator
        return DiffusionLM(GPT2LMHeadModel(config), tokenizer, spec).eval()
