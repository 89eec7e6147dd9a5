# Turns a small causal LM into a block-diffusion model, and teaches it the format of a sorted list but not the order.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  attention: block_causal
  block_size: 4
  mask_token: <empty_output>  # a special token that chat text never holds
lora: {r: 16}
data: {task: sorting, chat: false, options: {shuffled: true}, eval_split: validation, max_eval_rows: 100}
rewards:
  - {name: match, options: {partial: true}}
sampling: {max_new_tokens: 10}
training:
  output_dir: runs/smollm2-sorting-sft
  prompts_per_step: 16
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 5
  max_steps: 100
