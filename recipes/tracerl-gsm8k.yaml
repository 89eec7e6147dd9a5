# TraceRL on GSM8K. Not run at full size; docs/objectives.md lists the departures from its paper.
model: {name: GSAI-ML/LLaDA-8B-Instruct, dtype: bfloat16}
lora: {r: 128, alpha: 64}
data: {task: gsm8k}
rewards: [math]
sampling: {max_new_tokens: 256, block_size: 32, steps_per_block: 32, temperature: 0.8, order: confidence}
estimator: {name: trajectory, options: {merge: 8}}
objective: {name: token_grpo, group_size: 8, advantage: standardized, clip: 0.2, kl_weight: 0.01}
training:
  output_dir: runs/tracerl-gsm8k
  prompts_per_step: 32
  learning_rate: 1e-5  # ten times the authors' rate, which is for all weights
  adam_beta2: 0.999
  max_steps: 2400
  eval_steps: 240
  save_total_limit: 3
  activation_checkpointing: true
  deepspeed: zero2
