"""Tiny models, and slow plain versions of the sampler and the ELBO that run on stock attention."""

import copy
from itertools import combinations
from math import comb

import torch
from transformers import LlamaConfig, LlamaForCausalLM, ModernBertConfig, ModernBertForMaskedLM

from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.models.tiny import tiny_tokenizer

STOP, MASK, VOCAB = 10, 11, 13
KINDS = {
    "block_causal": ("block_causal", "sequence_start", False),
    "block_causal_shifted": ("block_causal", "sequence_start", True),
    "block_causal_from_prompt_end": ("block_causal", "prompt_end", False),
    "first_token_apart": ("block_causal", "sequence_start", True),
    "causal_prefix": ("causal_prefix", "prompt_end", False),
    "bidirectional": ("bidirectional", "prompt_end", False),
    "bidirectional_shifted": ("bidirectional", "prompt_end", True),
    "encoder": ("bidirectional", "prompt_end", False),
}
# Shorter than a block, on a border, and ending mid-block.
PROMPTS = [[3, 1], [4, 1, 5, 9], [2, 6, 5, 3, 5, 8, 9], [7, 9, 3, 2, 3, 8, 4, 6], [2, 6, 4, 3, 3, 8, 3, 2, 7]]


def make_model(kind="block_causal", block_size=4, seed=0):
    attention, origin, shift = KINDS[kind]
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        if kind == "encoder":
            ids = dict.fromkeys(("pad_token_id", "eos_token_id", "bos_token_id", "cls_token_id", "sep_token_id"), STOP)
            backbone = ModernBertForMaskedLM(ModernBertConfig(**sizes, **ids, local_attention=8, initializer_range=0.3))
        else:
            backbone = LlamaForCausalLM(LlamaConfig(**sizes, num_key_value_heads=2, initializer_range=0.2))
    spec = DiffusionSpec(
        attention=attention,
        block_size=block_size,
        block_origin=origin,
        logit_shift=shift,
        mask_id=MASK,
        stop_ids=(STOP,),
        first_token_from_prefix=kind in ("first_token_apart", "causal_prefix"),
    )
    return DiffusionLM(backbone, tiny_tokenizer(), spec).eval()


def perturbed(model, size=0.05):
    """Moves every trained weight. Biases and an adapter's B start at 0 and norms at 1, which would hide a fault."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return model


class Plain:
    """One sequence at a time, with no cache and no packing."""

    def __init__(self, model):
        self.spec, self.size = model.spec, model.spec.block_size
        self.backbone = copy.deepcopy(model.backbone)
        self.backbone.set_attn_implementation("eager")

    def block_of(self, prompt, position):
        return (position - (len(prompt) if self.spec.block_origin == "prompt_end" else 0)) // self.size

    def log_probs(self, prompt, ids, temperature=1.0):
        """Row i predicts token i. Under a causal prefix, only in the first block that has a mask."""
        blocks, at = torch.tensor([self.block_of(prompt, i) for i in range(len(ids))]), torch.arange(len(ids))
        hidden = (blocks[None, :] > blocks[:, None]) & self.spec.block_causal
        if self.spec.causal_prefix:
            start = blocks.tolist().index(blocks[ids.index(MASK)])
            hidden |= (at[None, :] > at[:, None]) & (at[:, None] < start)
        mask = None if "Bert" in type(self.backbone).__name__ else (hidden * -1e30)[None, None]
        logits = self.backbone(input_ids=torch.tensor([ids]), attention_mask=mask).logits[0]
        if self.spec.logit_shift:
            logits = logits.roll(1, 0)
        elif self.spec.causal_prefix:
            logits = logits[at - (at == start).long()]
        return (logits.index_fill(1, torch.tensor([MASK]), -torch.inf) / temperature).log_softmax(-1)

    def blocks(self, prompt, length):
        positions = range(len(prompt), len(prompt) + length)
        numbers = sorted({self.block_of(prompt, i) for i in positions})
        return [[i for i in positions if self.block_of(prompt, i) == number] for number in numbers]

    @torch.no_grad()
    def greedy(self, prompt, new_tokens, steps, order="confidence", threshold=None, stop=True):
        """The response, and the step that revealed each token."""
        length = new_tokens
        while self.spec.block_causal and self.block_of(prompt, len(prompt) + length) == self.block_of(
            prompt, len(prompt) + length - 1
        ):
            length += 1
        ids, revealed, step = prompt + [MASK] * length, {}, 0
        for block in self.blocks(prompt, length):
            total = self.size if self.spec.block_causal else len(block)
            if self.spec.first_token_from_prefix and len(block) == self.size:
                ids[block[0]], revealed[block[0]] = int(self.log_probs(prompt, ids)[block[0]].argmax()), step
                step += 1
            for count in (total // steps + (i < total % steps) for i in range(steps)):
                if not (masked := [i for i in block if i not in revealed]):
                    break
                p = self.log_probs(prompt, ids).exp()
                top = p.topk(2).values
                score = {
                    "entropy": -torch.special.entr(p).sum(-1),
                    "margin": top[:, 0] - top[:, 1],
                    "left_to_right": -torch.arange(len(ids)),
                }.get(order, top[:, 0]).tolist()
                opens = [i for i in masked if self.block_of(prompt, i) != self.block_of(prompt, i - 1)]
                forced = opens if self.spec.block_causal and self.spec.logit_shift else []
                chosen = (forced + sorted(set(masked) - set(forced), key=score.__getitem__, reverse=True))[:count]
                above = [i for i in masked if threshold is not None and (top[i, 0] > threshold or i in forced)]
                for i in above if len(above) >= len(chosen) else chosen:
                    ids[i], revealed[i] = int(p[i].argmax()), step
                step += 1
            if stop and STOP in ids[len(prompt) :]:
                break
        return [ids[i] for i in sorted(revealed)], [revealed[i] for i in sorted(revealed)]

    def view_score(self, prompt, response, block, masked, canvas=None, temperature=1.0):
        """The summed log-probability of the masked positions of one block."""
        text = prompt + response
        ids = [MASK if i in masked else token for i, token in enumerate(text[: block[-1] + 1])]
        ids += [MASK] * (len(prompt) + (canvas or len(response)) - len(ids))
        log_probs = self.log_probs(prompt, ids, temperature)
        if (
            self.spec.first_token_from_prefix
            and len(masked) > 1
            and block[0] in masked
            and self.opens(prompt, block[0])
        ):
            return log_probs[block[0], text[block[0]]] + self.view_score(
                prompt, response, block, [i for i in masked if i != block[0]], canvas, temperature
            )
        return sum(log_probs[i, text[i]] for i in masked)

    def opens(self, prompt, position):
        return self.block_of(prompt, position) != self.block_of(prompt, position - 1)

    def block_terms(self, prompt, response, any_order=False, **settings):
        """For each block, every mask with its probability and its l_b. A token that must go first is in no mask."""
        terms = []
        for block in self.blocks(prompt, len(response)):
            goes_first = self.spec.first_token_from_prefix or (self.spec.block_causal and self.spec.logit_shift)
            apart = goes_first and not any_order and len(block) > 1 and self.opens(prompt, block[0])
            free = block[apart:]
            first = self.view_score(prompt, response, block, block[:1], **settings) if apart else 0
            terms.append(
                [
                    (
                        mask,
                        1 / (len(free) * comb(len(free), m)),
                        first + len(free) / m * self.view_score(prompt, response, block, mask, **settings),
                    )
                    for m in range(1, len(free) + 1)
                    for mask in combinations(free, m)
                ]
            )
        return terms

    def elbo(self, prompt, response, **settings):
        return sum(
            chance * value for terms in self.block_terms(prompt, response, **settings) for _, chance, value in terms
        )


class PlainCached(Plain):
    """The model under Fast-dLLM's caches, on transformers' own cache class. Gradients flow through the cache."""

    def __init__(self, model, cache):
        super().__init__(model)
        self.cache = cache

    def view_score(self, prompt, response, block, masked, canvas=None, temperature=1.0, scored=None):
        text, length = prompt + response, len(prompt) + (canvas or len(response))
        refresh = text[: block[0]] + [MASK] * (length - block[0])
        stored = self.backbone(torch.tensor([refresh]), torch.zeros(1, 1, length, length), use_cache=True)
        ids = [text[i] if i in block and i not in masked else token for i, token in enumerate(refresh)]
        first, end = block[0] - self.spec.logit_shift, block[-1] + 1 if self.cache == "dual" else length
        # The window's keys are appended to the cache, and the stale ones that they replace are hidden.
        hidden = torch.zeros(1, 1, end - first, length + end - first)
        hidden[..., first:end] = -1e30
        positions = torch.arange(first, end)[None]
        logits = self.backbone(torch.tensor([ids[first:end]]), hidden, positions, stored.past_key_values).logits[0]
        log_probs = (logits.index_fill(1, torch.tensor([MASK]), -torch.inf) / temperature).log_softmax(-1)
        return sum(log_probs[i - block[0], text[i]] for i in (masked if scored is None else scored))


def gradient(value, backbone):
    trained = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(value, trained, retain_graph=True)])
