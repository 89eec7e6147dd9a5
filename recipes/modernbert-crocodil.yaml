# CRoCoDiL's stage 1 on GSM8K's short questions, with MiniLM. modernbert-crocodil-prior follows it. Sized for one CPU core.
extends: modernbert-questions
objective:
  name: autoencoder
  encoder: sentence-transformers/all-MiniLM-L6-v2
  spans: true
  registers: 16
  latent_width: 32
  new_learning_rate: 1e-3
  encoder_learning_rate: 1e-4
training: {output_dir: runs/modernbert-crocodil, max_steps: 600}
