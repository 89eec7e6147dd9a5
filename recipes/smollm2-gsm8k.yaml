# GRPO on GSM8K, from the model that smollm2-gsm8k-sft leaves. Sized for a CPU.
model: {name: runs/smollm2-gsm8k-sft/final}
lora: {r: 16}
data: {task: gsm8k, system: You solve maths problems., template: "{prompt}", max_eval_rows: 200}
rewards:
  - math
  - {name: format, weight: 0.2}
sampling: {max_new_tokens: 96, temperature: 0.7}
objective: {name: grpo, group_size: 8}
training:
  output_dir: runs/smollm2-gsm8k
  prompts_per_step: 4
  positions_per_pass: 2048  # the default takes 15 GB in float32
  learning_rate: 2e-4
  max_steps: 16
  save_steps: 4
