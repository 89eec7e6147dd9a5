# CRoCoDiL's stage 1 on GSM8K's short questions: ModernBERT learns to read MiniLM's latents. Sized for one CPU core.
model: {name: answerdotai/ModernBERT-base}
lora: {r: 16}
data:
  task: text
  train: {name: openai/gsm8k, config: main}
  eval: {name: openai/gsm8k, config: main}
  columns: {text: question}
  max_eval_rows: 400  # of which those that fit the canvas count
sampling: {max_new_tokens: 40, block_size: 40, steps_per_block: 4, temperature: 0}
objective:
  name: autoencoder
  encoder: sentence-transformers/all-MiniLM-L6-v2
  registers: 8
  latent_width: 128
  new_learning_rate: 1e-3
  cosine: 0.9
  full_mask_share: 0.5
training:
  output_dir: runs/modernbert-crocodil
  prompts_per_step: 8
  learning_rate: 3e-4
  lr_scheduler_type: linear
  warmup_steps: 10
  max_steps: 400
  save_steps: 200
