# GRPO on 4x4 Sudoku with a bidirectional model, from the one that modernbert-sudoku-sft leaves. Sized for one CPU core.
model: {name: runs/modernbert-sudoku-sft/final, dtype: bfloat16}  # use float32 on a CPU without bfloat16 instructions
lora: {r: 16}
data: {task: sudoku, chat: false, options: {bare: true, spaced: true, blanks: 6}, max_eval_rows: 200}
rewards:
  - {name: sudoku, options: {partial: true}}
sampling: {max_new_tokens: 16, temperature: 0.7}
objective: {name: grpo, group_size: 4}
training:
  output_dir: runs/modernbert-sudoku
  prompts_per_step: 8
  learning_rate: 5e-4
  lr_scheduler_type: linear
  warmup_steps: 2
  max_steps: 16
  eval_steps: 16
  save_steps: 4
  save_total_limit: 1
