"""Counts the operations of a denoising pass, and of scoring a completion, through the trainer on the stand-in device.

It uses public names alone, so it also counts an earlier release: `python -m count_operations MODEL_SECTION_AS_JSON`.
"""

import json
import sys
from contextlib import redirect_stdout, suppress
from tempfile import TemporaryDirectory

import stand_in_device  # isort: skip

import peft
import torch

from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer, load_model

PAIR = {"name": "full_block", "shared": True, "options": {"views": 2, "mirrored": True, "focus": 0.4}}


class Enough(Exception):
    pass


def between_passes(section, sampling, passes, with_gradient):
    """Trains with LoRA and checkpointing. Returns the operations from the start of one such pass to that of another."""
    model, marks = load_model(**section, device=stand_in_device.DEVICE, dtype="bfloat16"), []

    def mark(*_):
        if torch.is_grad_enabled() == with_gradient:
            marks.append(counts.launches.total())
            if len(marks) > passes.stop:
                raise Enough

    model.backbone.get_input_embeddings().register_forward_hook(mark)
    with TemporaryDirectory() as folder, stand_in_device.counting() as counts, suppress(Enough):
        config = DiffusionGRPOConfig(
            output_dir=folder,
            sampling={"temperature": 0.9, "stop_at_eos": False} | sampling,
            estimator=PAIR | {"cache": sampling.get("cache", "exact")},
            objective={"group_size": 3},
            prompts_per_step=1,
            positions_per_pass=4096,  # one completion
            activation_checkpointing=True,
        )
        rows, lora = [{"prompt": list(range(8)) * 16}], peft.LoraConfig(r=8, lora_alpha=4)
        DiffusionGRPOTrainer(model, lambda **_: [0.0, 1.0, 4.0], config, rows, peft_config=lora).train()
    return (marks[passes.stop] - marks[passes.start]) / len(passes)


def count(section):
    """Counts the mean of two blocks' passes, and a second micro-batch, which also adds to the first's gradient."""
    block_causal = section["attention"] == "block_causal"
    own = {"max_new_tokens": 1024} if block_causal else {"max_new_tokens": 256, "block_size": 32, "cache": "dual"}
    steps = 4 if block_causal else 16
    denoising = own | {"order": "top_probability", "steps_per_block": steps}
    scoring = own | {"order": "random", "steps_per_block": 1}
    return {
        "denoising_pass": between_passes(section, denoising, range(steps, 3 * steps), with_gradient=False),
        "scoring": between_passes(section, scoring, range(1, 2), with_gradient=True),
    }


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        counted = count(json.loads(sys.argv[1]))
    print(json.dumps(counted))
