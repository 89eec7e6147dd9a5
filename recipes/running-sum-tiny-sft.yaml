# Teacher forcing of a tiny block-causal model on running sums, whose answers span 8 blocks.
model: {name: tiny}
data: {task: running_sum, options: {validation_rows: 200}, eval_split: validation}
rewards: [match]
sampling: {max_new_tokens: 32, batch_size: 512}
training:
  output_dir: runs/running-sum-tiny-sft
  prompts_per_step: 32
  learning_rate: 2e-3
  warmup_steps: 30
  max_steps: 4000
  eval_steps: 50
  save_steps: 4000
eval:
  stop_at_accuracy: 0.95
