# CRoCoDiL's stage 1: a tiny demasker and its encoder, on repeated motifs. crocodil-tiny-prior follows it.
model: {name: tiny, attention: bidirectional}
data: {task: motif}
sampling: {max_new_tokens: 32, block_size: 32, order: random, batch_size: 512}
objective: {name: autoencoder, registers: 4, latent_width: 16, full_mask_share: 0.5}
training:
  output_dir: runs/crocodil-tiny
  prompts_per_step: 32
  learning_rate: 2e-3
  lr_scheduler_type: linear
  warmup_steps: 30
  max_steps: 1000
  eval_steps: 200
  save_steps: 1000
eval:
  sampling: {temperature: 1}  # with no prompt, greedy texts would all be alike
