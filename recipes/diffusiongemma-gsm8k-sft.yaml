# DiffusionGemma on GSM8K's solutions, as in TRL's example, but its rate decays to 0. Not run at full size.
model: {name: google/diffusiongemma-26B-A4B-it, dtype: bfloat16}
lora: {r: 16, alpha: 32}
data: {task: gsm8k}
sampling: {max_new_tokens: 768}
objective: {name: denoising}
training:
  output_dir: runs/diffusiongemma-gsm8k-sft
  prompts_per_step: 64
  learning_rate: 1.5e-4
  lr_scheduler_type: cosine
  warmup_steps: 25
  weight_decay: 1e-4
  extra: {adam_beta1: 0.95}
  max_steps: 800
  eval_steps: 200
  save_total_limit: 3
  activation_checkpointing: true
  positions_per_pass: 4096
  deepspeed: zero2
