# Nemotron-Labs-Diffusion-8B on GSM8K. Not run at full size.
model: {name: nvidia/Nemotron-Labs-Diffusion-8B, dtype: bfloat16}
lora: {r: 128, alpha: 64}
data: {task: gsm8k}
rewards:
  - math
  - {name: format, weight: 0.1}
sampling: {max_new_tokens: 512, threshold: 0.9, temperature: 0.9, order: top_probability}
estimator: {name: trajectory}
objective: {name: grpo, group_size: 8, updates_per_batch: 2}
training:
  output_dir: runs/nemotron-gsm8k
  prompts_per_step: 16
  learning_rate: 3e-6
  weight_decay: 0.1
  max_grad_norm: 0.2
  max_steps: 2000
  eval_steps: 200
  save_total_limit: 3
  activation_checkpointing: true
  deepspeed: zero2
