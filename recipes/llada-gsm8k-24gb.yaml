# LLaDA-8B-Instruct on GSM8K, for one 24 GB card by the dry run's estimate. Not run at full size.
extends: llada-gsm8k
lora: {r: 32, alpha: 16}
data: {max_prompt_tokens: 320, max_eval_rows: 400}  # the limit keeps a long prompt from outgrowing the card
sampling: {batch_size: 8}
training:
  output_dir: runs/llada-gsm8k-24gb
  prompts_per_step: 4
  max_steps: 1000
  activation_checkpointing: true
  positions_per_pass: 4096
  merge_for_rollouts: false  # a merged copy of the weights would take 14 GB
  deepspeed: null
eval:
  sampling: {batch_size: 16}
