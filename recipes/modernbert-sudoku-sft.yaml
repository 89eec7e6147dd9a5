# Teaches a pretrained masked LM a little 4x4 Sudoku, as the warm start of modernbert-sudoku.
model: {name: answerdotai/ModernBERT-base, block_size: 4, dtype: bfloat16}
lora: {r: 16}
data: {task: sudoku, chat: false, options: {bare: true, spaced: true, blanks: 6, validation_rows: 50}, eval_split: validation}
rewards:
  - {name: sudoku, options: {partial: true}}
estimator: sequence
sampling: {max_new_tokens: 16}
training:
  output_dir: runs/modernbert-sudoku-sft
  prompts_per_step: 16
  learning_rate: 1e-3
  warmup_steps: 5
  max_steps: 400
  eval_steps: 20
eval:
  stop_at_accuracy: 0.15
