# DiffusionGemma on GSM8K, by RL. Not run at full size.
model: {name: google/diffusiongemma-26B-A4B-it, dtype: bfloat16}
lora: {r: 16, alpha: 32}
data: {task: gsm8k}
rewards:
  - math
  - {name: format, weight: 0.1}
sampling: {max_new_tokens: 512, batch_size: 16, uniform: {t_max: 1.0, t_min: 0.8}}  # hotter than published, to explore
estimator: {name: full_block, shared: true}
objective: {name: grpo, group_size: 8, updates_per_batch: 2}
training:
  output_dir: runs/diffusiongemma-gsm8k
  prompts_per_step: 16
  learning_rate: 3e-6
  weight_decay: 0.1
  max_grad_norm: 0.2
  max_steps: 2000
  eval_steps: 200
  save_total_limit: 3
  activation_checkpointing: true
  positions_per_pass: 4096
  merge_for_rollouts: false  # the weights alone fill most of an 80 GB card
  deepspeed: zero2
eval:
  sampling: {temperature: 1, uniform: {t_max: 0.8, t_min: 0.4}}  # the published sampler
