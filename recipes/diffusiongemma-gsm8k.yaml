# DiffusionGemma on GSM8K, by RL. Not run at full size.
extends: sdar-moe-math
model: {name: google/diffusiongemma-26B-A4B-it}
lora: {r: 16, alpha: 32, target_modules: null}
data: {task: gsm8k}
sampling: {max_new_tokens: 512, temperature: 1.0, uniform: {t_max: 1.0, t_min: 0.8}}  # hotter than published, to explore
estimator: {name: full_block, shared: true}
training: {output_dir: runs/diffusiongemma-gsm8k}
eval:
  sampling: {temperature: 1, uniform: {t_max: 0.8, t_min: 0.4}}  # the published sampler
