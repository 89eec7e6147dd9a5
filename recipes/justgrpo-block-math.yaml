# Block JustGRPO on MATH. Not run at full size; docs/objectives.md lists the departures from its authors.
model: {name: JetLM/SDAR-8B-Chat, dtype: bfloat16}
lora: {r: 128, alpha: 64}
data: {task: math}
rewards: [math]
sampling: {max_new_tokens: 512, order: left_to_right}
estimator: {name: trajectory}
objective:
  loss_type: dapo
  scale_rewards: none
  kl_weight: 0.01
  use_bias_correction_kl: false
  sampler_correction: {mode: token_truncate, clip_max: 2}
training:
  output_dir: runs/justgrpo-block-math
  prompts_per_step: 128
  learning_rate: 3e-6  # ten times the authors' rate, which is for all weights
  adam_beta2: 0.999
  weight_decay: 0.01
  warmup_steps: 13
  max_steps: 100
  eval_steps: 20
  save_steps: 10
  activation_checkpointing: true
  save_total_limit: 3
  deepspeed: zero2
eval:
  sampling: {order: confidence}
