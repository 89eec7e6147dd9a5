"""RL on a tiny DiffusionGemma, by the trajectory and by the denoising surrogate.

A model of transformers' own class, with random weights, learns to sort five digits by `sft`, until it is right a
third of the time on validation rows. Each estimator then continues from there. A second start continues the first.
"""

from dataclasses import replace
from pathlib import Path

import torch
import yaml
from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

from experiments._harness import Experiment, Row, evaluations, over_seeds, start, training_seconds
from rl_dlm.models.tiny import tiny_tokenizer

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "sliding_window": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "global_head_dim": 16,
    "num_experts": 2,
    "top_k_experts": 1,
    "moe_intermediate_size": 16,
    "rope_parameters": {
        kind: {"rope_type": "default", "rope_theta": 100.0} for kind in ("full_attention", "sliding_attention")
    },
}
VISION = {"model_type": "gemma4_vision", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}
RECIPE = {
    "model": "random",
    "data": {"task": "sorting", "template": "{prompt}:"},
    "rewards": [{"name": "match", "options": {"partial": True}}],
    "sampling": {"max_new_tokens": 12, "batch_size": 512, "uniform": {"max_denoising_steps": 4}},
    "eval": {"sampling": {"temperature": 1}},
}
WARM_START = ["data.eval_split=validation", "data.max_eval_rows=200", "eval.stop_at_accuracy=0.33"]
WARM_START += ["training.prompts_per_step=32", "training.learning_rate=2e-3", "training.warmup_steps=20"]
WARM_START += ["training.max_steps=3000", "training.eval_steps=10"]
RL = ["objective={group_size: 8}", "training.prompts_per_step=8", "training.max_steps=100", "training.eval_steps=50"]
RL += ["training.learning_rate=1e-4", "training.warmup_steps=5"]
ARMS = {"trajectory": ["estimator=trajectory"], "surrogate": ["estimator={name: full_block, shared: true}"]}


def warm_start(experiment: Experiment) -> Path:
    tokenizer, folder = tiny_tokenizer(["0 1:"]), experiment.folder
    text = TEXT | {"vocab_size": len(tokenizer), "pad_token_id": None, "bos_token_id": None}
    torch.manual_seed(0)
    config = DiffusionGemmaConfig(text_config=text, vision_config=VISION, canvas_length=4)
    DiffusionGemmaForBlockDiffusion(config).save_pretrained(folder / "random")
    tokenizer.save_pretrained(folder / "random")
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    return experiment.train("sft", str(folder / "recipe.yaml"), "warm-start", 0, *WARM_START)


def one_run(experiment: Experiment, arm: str, seed: int) -> Row:
    recipe, model = str(experiment.folder / "recipe.yaml"), experiment.folder / "warm-start"
    folder = experiment.train("train", recipe, f"{arm}-{seed}", seed, *RL, *ARMS[arm], model=model)
    before, *_, after = evaluations(folder)
    return {"before": before, "after": after, "gain": after - before, "seconds": training_seconds(folder)}


if __name__ == "__main__":
    experiment = replace(start("diffusion-gemma", __doc__, [0, 1, 2], arms=list(ARMS)), keep=True)
    experiment.map(warm_start, [()])
    results = {arm: experiment.map(one_run, [(arm, seed) for seed in experiment.seeds]) for arm in experiment.arms}
    experiment.summarise({arm: over_seeds(runs) for arm, runs in results.items()})
