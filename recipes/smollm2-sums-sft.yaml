# Converts a small causal LM to block diffusion, and teaches it a little of worked sums, as the warm start of smollm2-sums.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  attention: block_causal
  block_size: 4
  dtype: bfloat16
  mask_token: <empty_output>  # a special token that chat text never holds
lora: {r: 16}
data:
  task: running_sum
  options: {worked: true, length: 5, train_rows: 1500, validation_rows: 100, test_rows: 200}
  template: "{prompt}:"
  chat: false
  eval_split: validation
  max_eval_rows: 50
rewards:
  - {name: match, options: {partial: true}}
sampling: {max_new_tokens: 28}
training:
  output_dir: runs/smollm2-sums-sft
  prompts_per_step: 8
  learning_rate: 1e-3
  warmup_steps: 5
  max_steps: 800
  eval_steps: 10
eval:
  stop_at_accuracy: 0.15
