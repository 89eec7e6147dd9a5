# CRoCoDiL's stage 2 for the model that crocodil-llada leaves, evaluated with ConWithinDisc. Not run at full size.
model: {name: runs/crocodil-llada/final, dtype: bfloat16}
data:
  task: text
  train: {name: codeparrot/codeparrot-clean-train, split: 'train[:1000000]'}
  columns: {text: content}
  holdout: 1000
sampling:
  max_new_tokens: 512
  block_size: 512
  steps_per_block: 32
  order: random
  latent: {prior_steps: 32, refresh_after: [16]}
objective: {name: latent_prior, registers: 8, width: 4096, layers: 12}
training:
  output_dir: runs/crocodil-llada-prior
  prompts_per_step: 256
  learning_rate: 2e-4
  lr_scheduler_type: cosine
  warmup_steps: 500
  max_steps: 50000
  save_steps: 10000
  save_total_limit: 1
eval:
  sampling: {temperature: 1}
  measures: [length, distinct, perplexity]
