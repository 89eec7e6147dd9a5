# Turns a small causal LM into a block-diffusion model, on GSM8K's training solutions. Sized for a CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  attention: block_causal
  block_size: 4
  mask_token: <empty_output>  # a special token that chat text never holds
lora: {r: 16}
data: {task: gsm8k, system: You solve maths problems., template: "{prompt}", max_eval_rows: 16}
sampling: {max_new_tokens: 96}
training:
  output_dir: runs/smollm2-gsm8k-sft
  prompts_per_step: 4
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 5
  max_steps: 150
  save_steps: 50
