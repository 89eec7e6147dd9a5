# Converts SmolLM2 to block diffusion on orders that it writes as JSON, as the start of smollm2-multi-block.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  attention: block_causal
  block_size: 4
  block_origin: prompt_end
  dtype: bfloat16
  mask_token: <empty_output>  # a special token that chat text never holds
lora: {r: 16}
data: {task: orders, chat: false, eval_split: validation, max_eval_rows: 100}
rewards: [match]
sampling: {max_new_tokens: 48, temperature: 0, threshold: 0.9}
training:
  output_dir: runs/smollm2-orders-sft
  prompts_per_step: 8
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 5
  max_steps: 200
  save_steps: 100
