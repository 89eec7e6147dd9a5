# MultiTF on the model that running-sum-tiny-sft leaves, evaluated with MultiBD.
model: {name: runs/running-sum-tiny-sft/final}
data: {task: running_sum}
rewards: [match]
sampling: {max_new_tokens: 32, temperature: 0, threshold: 0.95, multi_block: {slots: 4, semi_threshold: 0.9}, batch_size: 512}
objective: {name: multi_tf, largest_group: 4, round_up: true}
training:
  output_dir: runs/multi-block-tiny
  prompts_per_step: 32
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 20
  max_steps: 600
  save_steps: 600
