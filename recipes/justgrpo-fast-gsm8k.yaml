# JustGRPO-Fast on GSM8K. Not run at full size; docs/objectives.md lists the departures from its authors.
model: {name: GSAI-ML/LLaDA-8B-Instruct, dtype: bfloat16}
lora: {r: 128, alpha: 64}
data: {task: gsm8k}
rewards: [math]
sampling: {max_new_tokens: 256, block_size: 32, order: left_to_right}
estimator: {name: high_entropy, options: {share: 0.25}}
objective: {loss_type: dr_grpo, group_size: 16, scale_rewards: group}
training:
  output_dir: runs/justgrpo-fast-gsm8k
  prompts_per_step: 64
  learning_rate: 5e-5  # ten times the authors' rate, which is for all weights
  adam_beta2: 0.999
  max_steps: 125
  eval_steps: 25
  save_steps: 5
  positions_per_pass: 6144
  save_total_limit: 3
  deepspeed: zero2
eval:
  sampling: {order: confidence}
