# CRoCoDiL's stage 2: the latent prior for the model that crocodil-tiny leaves, evaluated with ConThenDisc.
model: {name: runs/crocodil-tiny/final}
data: {task: motif}
rewards: [rl_dlm.data.toy_texts:valid_motif]
sampling:
  max_new_tokens: 32
  block_size: 32
  steps_per_block: 2
  order: random
  temperature: 0  # the latent supplies the diversity
  latent: {prior_steps: 16}
  batch_size: 512
objective: {name: latent_prior, width: 512}
training:
  output_dir: runs/crocodil-tiny-prior
  prompts_per_step: 32
  learning_rate: 2e-3
  lr_scheduler_type: linear
  warmup_steps: 30
  max_steps: 3000
  save_steps: 3000
eval:
  measures: [distinct]
