# Credits each step of a worked sum. First run: rl-dlm sft smollm2-sums-sft
extends: smollm2-sums
rewards:
  - match
  - {name: process_reward.py:worked_steps, options: {tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct}}
training: {output_dir: runs/process-reward}
