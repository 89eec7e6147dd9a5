# ESPO on GSM8K. Not run at full size; docs/objectives.md lists the departures from its paper.
model: {name: GSAI-ML/LLaDA-8B-Instruct, dtype: bfloat16}
lora: {r: 128, alpha: 64}
data: {task: gsm8k}
rewards: [math]
sampling: {max_new_tokens: 256, block_size: 32, steps_per_block: 32, temperature: 1.0, order: confidence}
estimator: {name: sequence, options: {draws: 2, complementary: true}}
objective: {name: grpo, group_size: 6, advantage: leave_one_out, updates_per_batch: 8, clip: 0.2, kl_weight: 1e-3}
training:
  output_dir: runs/espo-gsm8k
  prompts_per_step: 16
  learning_rate: 3e-6
  weight_decay: 0.01
  max_grad_norm: 0.2
  max_steps: 2400
  eval_steps: 240
  save_total_limit: 3
  activation_checkpointing: true
  deepspeed: zero2
eval:
  sampling: {steps_per_block: 16}
