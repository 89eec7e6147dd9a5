# d1's diffu-GRPO on GSM8K. Not run at full size; docs/objectives.md lists the departures from its paper.
model: {name: GSAI-ML/LLaDA-8B-Instruct, dtype: bfloat16}
lora: {r: 128, alpha: 64}
data: {task: gsm8k}
rewards:
  - {name: math, weight: 2}  # as the authors pay: advantages are not scaled, so the size matters
  - {name: format, weight: 0.5}
sampling: {max_new_tokens: 256, block_size: 32, steps_per_block: 16, temperature: 0.9, order: confidence}
estimator: {name: mean_field}
objective: {name: token_grpo, group_size: 6, advantage: mean, updates_per_batch: 12, clip: 0.5, kl_weight: 0.04}
training:
  output_dir: runs/d1-gsm8k
  prompts_per_step: 16
  learning_rate: 3e-6
  weight_decay: 0.1
  max_grad_norm: 0.2
  max_steps: 2400
  eval_steps: 240
  save_total_limit: 3
  activation_checkpointing: true
  deepspeed: zero2
