"""Writes a saved adapter's README.md, which says how to load it."""

from pathlib import Path

from huggingface_hub import ModelCardData

from rl_dlm.models.checkpoints.source import MERGED_FOLDER, Base, Source
from rl_dlm.models.diffusion_lm import DiffusionLM

CARD = "README.md"
MARK = "<!-- rl-dlm rewrites this card when it saves here. Remove this line to keep your edits. -->"

_WITH_RL_DLM = """# LoRA adapter for a diffusion language model

It was trained with rl-dlm. The model has {attention}, and {noise}.
The output at a position predicts {predicted}. `diffusion.json` holds these settings.

Below, `ADAPTER` is this folder or its hub id.

## With rl-dlm

```python
from rl_dlm import SamplingConfig, generate, load_model

model = load_model(ADAPTER)
print(generate(model, [PROMPT], SamplingConfig(max_new_tokens=16, temperature=0))[0].text)
```

`rl-dlm export ADAPTER OUTPUT` merges it into its base, and writes one full model.

## With peft

"""
_AUTO = """```python
from peft import AutoPeftModel

model = AutoPeftModel.from_pretrained(ADAPTER)
```
"""
_IN_ORDER = """This adapter was trained on top of others, of which the folder holds copies. They must
be merged first, so peft's Auto classes refuse it. transformers' `from_pretrained` would silently leave them out.

```python
from peft import PeftModel
from transformers import {stock_class}

model = {stock_class}.from_pretrained({base!r}, revision={revision!r})
for subfolder in {earlier!r}:
    model = PeftModel.from_pretrained(model, ADAPTER, subfolder=subfolder).merge_and_unload()
model = PeftModel.from_pretrained(model, ADAPTER)
```
"""
_WEIGHTS_ALONE = """
That gives the weights alone. The class knows nothing of the attention pattern or of denoising, so its `generate`
does not sample this model.
"""
_AUTHORS_CODE = """peft cannot load it, since its tensors have other names than in the authors' code.
`rl-dlm export` writes their layout.
"""


def _card(model: DiffusionLM, base: Base, stock_class: str | None) -> str:
    spec, source = model.spec, model.source or Source()
    earlier = [f"{MERGED_FOLDER}/{index}" for index in range(len(source.merged_adapters))]
    with_peft = (_IN_ORDER if earlier else _AUTO) + _WEIGHTS_ALONE if stock_class else _AUTHORS_CODE
    text = (_WITH_RL_DLM + with_peft).format(
        attention=f"{spec.attention} attention in blocks of {spec.block_size}"
        if spec.block_causal
        else "full attention",
        noise="no mask token" if spec.mask_id is None else f"its mask token has the id {spec.mask_id}",
        predicted="the next token" if spec.logit_shift else "the token there",
        stock_class=stock_class,
        base=base.name,
        revision=base.commit,
        earlier=earlier,
    )
    # The hub refuses a base_model that is a local path.
    hub_base = base.name if base.commit else None
    header = ModelCardData(base_model=hub_base, library_name="peft", tags=["lora", "diffusion", "rl-dlm"]).to_yaml()
    return f"---\n{header}\n---\n{MARK}\n\n{text}"


def write_card(folder: Path, model: DiffusionLM, base: Base, stock_class: str | None) -> None:
    """Writes the card, unless the folder has a README of the user's. `stock_class` is the one that loads the base."""
    path = folder / CARD
    if not path.exists() or MARK.encode() in path.read_bytes():
        path.write_text(_card(model, base, stock_class), encoding="utf-8")
