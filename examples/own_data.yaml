# RL on your own file, with your own rewards. Paths count from this file's folder.
#   rl-dlm train examples/own_data.yaml model.name=runs/demo/warm-start/final
model: {name: your/model}
lora: {r: 8}
data:
  train: reverse.csv
  columns: {prompt: digits, answer: reversed}
  holdout: 8
rewards:
  - custom_reward.py:same_digits
  - {name: custom_reward.py:brevity, weight: 0.2, options: {limit: 5}}
sampling: {max_new_tokens: 8}
training: {output_dir: runs/own-data, prompts_per_step: 8, learning_rate: 1e-3, max_steps: 10}
