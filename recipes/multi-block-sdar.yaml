# MultiTF on SDAR-8B-Chat, with the paper's settings for blocks of 4. Not run at full size.
model: {name: JetLM/SDAR-8B-Chat, dtype: bfloat16}
data: {task: math}
rewards: [math]
sampling:
  max_new_tokens: 2048
  temperature: 0
  threshold: 0.95
  multi_block: {slots: 4, add_threshold: 0.1, semi_threshold: 0.25}
objective: {name: multi_tf, largest_group: 4, random_layouts: 2, weighted: true}
training:
  output_dir: runs/multi-block-sdar
  prompts_per_step: 32
  learning_rate: 1e-5
  lr_scheduler_type: cosine
  warmup_steps: 90
  weight_decay: 0.1
  adam_beta2: 0.999
  max_steps: 3000
  save_steps: 500
  save_total_limit: 2
  activation_checkpointing: true
  deepspeed: zero3
