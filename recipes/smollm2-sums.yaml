# GRPO on worked sums, whose answers span 6 or 7 blocks, from the model that smollm2-sums-sft leaves. Sized for one CPU core.
model: {name: runs/smollm2-sums-sft/final, dtype: bfloat16}  # use float32 on a CPU without bfloat16 instructions
lora: {r: 16}
data:
  task: running_sum
  options: {worked: true, length: 5, train_rows: 1500, validation_rows: 100, test_rows: 200}
  template: "{prompt}:"
  chat: false
rewards:
  - {name: match, options: {partial: true}}
sampling: {max_new_tokens: 28, temperature: 0.7}
objective: {name: grpo, group_size: 4}
training:
  output_dir: runs/smollm2-sums
  prompts_per_step: 8
  learning_rate: 5e-4
  lr_scheduler_type: linear
  warmup_steps: 2
  max_steps: 24
  eval_steps: 24
  save_steps: 4
  save_total_limit: 1
