# CRoCoDiL's stage 1 on LLaDA-8B-Base and Python programs. crocodil-llada-prior follows it. Not run at full size.
model: {name: GSAI-ML/LLaDA-8B-Base, dtype: bfloat16}
lora: {r: 128, alpha: 64}
data:
  task: text
  train: {name: codeparrot/codeparrot-clean-train, split: 'train[:1000000]'}
  columns: {text: content}
  holdout: 1000
sampling: {max_new_tokens: 512, block_size: 512, order: random}
objective: {name: autoencoder, encoder: answerdotai/ModernBERT-base, registers: 128, latent_width: 768, new_learning_rate: 1e-3}
training:
  output_dir: runs/crocodil-llada
  prompts_per_step: 256
  gradient_accumulation_steps: 4
  learning_rate: 2e-5
  warmup_steps: 200
  max_steps: 10000
  eval_steps: 500
  save_steps: 500
  save_total_limit: 2
  activation_checkpointing: true
  deepspeed: zero2
eval:
  sampling: {temperature: 1}  # with no prompt, greedy texts would all be alike
