# The demo's RL run: GRPO with LoRA on 4x4 Sudoku, from the warm start that `rl-dlm demo` leaves.
model: {name: runs/demo/warm-start/final}
lora: {r: 16}
data: {task: sudoku, options: {bare: true, train_rows: 10000, test_rows: 1000}}
rewards:
  - {name: sudoku, options: {partial: true}}
sampling: {max_new_tokens: 16, temperature: 0.5, batch_size: 512}
objective: {name: grpo, group_size: 4}
training:
  output_dir: runs/sudoku-tiny
  prompts_per_step: 32
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 10
  max_steps: 240
  eval_steps: 40
  save_steps: 100
