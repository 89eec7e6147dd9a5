"""The trainer from Python: teaches a model to write 1s.

python examples/train_from_python.py runs/demo/warm-start/final runs/ones
"""

import sys

from peft import LoraConfig

from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer, SamplingConfig, generate, load_model


def ones(completions, **_):
    return [text.count("1") / 8 for text in completions]


def main(model_name, output_dir):
    sampling = SamplingConfig(max_new_tokens=8)
    trainer = DiffusionGRPOTrainer(
        model=load_model(model_name),
        reward_funcs=[ones],
        args=DiffusionGRPOConfig(
            output_dir=output_dir, max_steps=15, prompts_per_step=4, learning_rate=5e-3, sampling=sampling
        ),
        train_dataset=[{"prompt": f"{number:04}"} for number in range(100)],
        peft_config=LoraConfig(r=8),
    )
    trainer.train()
    for label, name in (("before", model_name), ("after", f"{output_dir}/final")):
        texts = [rollout.text for rollout in generate(load_model(name), ["2024"], sampling, samples=32)]
        print(f"{label}: {sum(ones(texts)) / len(texts):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
