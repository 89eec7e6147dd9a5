# CRoCoDiL's stage 2 for the model that modernbert-crocodil leaves. Together they take the time of modernbert-questions.
extends: modernbert-questions
model: {name: runs/modernbert-crocodil/final}
lora: null
sampling: {steps_per_block: 4, latent: {prior_steps: 32}}
objective: {name: latent_prior, width: 1024}
training: {output_dir: runs/modernbert-crocodil-prior, prompts_per_step: 16, learning_rate: 1e-3, max_steps: 550}
eval: {sampling: {temperature: 0.5}}
