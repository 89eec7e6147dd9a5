# LLaDA-8B-Instruct on GSM8K, for one 24 GB card by the dry run's estimate. Not run at full size.
model: {name: GSAI-ML/LLaDA-8B-Instruct, dtype: bfloat16}
lora: {r: 32, alpha: 16}
# The limit on prompts keeps a long one from outgrowing the card.
data: {task: gsm8k, max_prompt_tokens: 320, max_eval_rows: 400}
rewards:
  - math
  - {name: format, weight: 0.1}
sampling:
  max_new_tokens: 256
  block_size: 32
  steps_per_block: 16
  temperature: 0.9
  cache: dual  # for exact rollouts, pass sampling.cache=exact
  batch_size: 8
objective: {name: grpo, group_size: 8, updates_per_batch: 2}
training:
  output_dir: runs/llada-gsm8k-24gb
  prompts_per_step: 4
  learning_rate: 3e-6
  weight_decay: 0.1
  max_grad_norm: 0.2
  max_steps: 1000
  eval_steps: 200
  save_total_limit: 3
  activation_checkpointing: true
  positions_per_pass: 4096
  merge_for_rollouts: false  # a merged copy of the weights would take 14 GB
eval:
  sampling: {cache: exact, batch_size: 16}
