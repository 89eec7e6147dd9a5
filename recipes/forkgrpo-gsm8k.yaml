# ForkGRPO on GSM8K. Not run at full size; docs/objectives.md lists the departures from its authors.
model: {name: GSAI-ML/LLaDA-8B-Instruct, dtype: bfloat16}
lora: {r: 128, alpha: 64}
data: {task: gsm8k}
rewards: [math]
sampling: {max_new_tokens: 256, block_size: 32, order: fork, threshold: 0.9}
estimator: {name: fallbacks}
objective: {loss_type: grpo, group_size: 16}
training:
  output_dir: runs/forkgrpo-gsm8k
  prompts_per_step: 16
  learning_rate: 2e-5
  max_steps: 500
  eval_steps: 50
  save_steps: 25
  positions_per_pass: 6144
  save_total_limit: 3
  deepspeed: zero2
eval:
  sampling: {order: confidence, threshold: null}
