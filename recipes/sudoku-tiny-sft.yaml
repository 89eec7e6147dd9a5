# The demo's warm start: a few supervised steps on 4x4 Sudoku.
model: {name: tiny}
data: {task: sudoku, options: {bare: true, train_rows: 10000, validation_rows: 200}, eval_split: validation}
rewards: [sudoku]
sampling: {max_new_tokens: 16, batch_size: 512}
training:
  output_dir: runs/sudoku-tiny-sft
  prompts_per_step: 64
  learning_rate: 1e-3
  warmup_steps: 20
  max_steps: 1000
  eval_steps: 2
  save_steps: 1000
eval:
  # Accuracy jumps within a few dozen steps, at a time that depends on the seed, so no step count would do.
  stop_at_accuracy: 0.4
