# Stable-DiffCoder-8B-Instruct on MBPP, tested on HumanEval. Not run at full size.
model: {name: ByteDance-Seed/Stable-DiffCoder-8B-Instruct, dtype: bfloat16}
lora: {r: 128, alpha: 64}
data: {task: code}
rewards:
  - code
sampling: {max_new_tokens: 512, temperature: 0.9}
objective: {name: grpo, group_size: 8, updates_per_batch: 2}
training:
  output_dir: runs/stable-diffcoder-code
  prompts_per_step: 16
  learning_rate: 3e-6
  weight_decay: 0.1
  max_grad_norm: 0.2
  max_steps: 2000
  eval_steps: 200
  save_total_limit: 3
  activation_checkpointing: true
  deepspeed: zero2
