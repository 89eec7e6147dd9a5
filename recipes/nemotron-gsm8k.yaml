# Nemotron-Labs-Diffusion-8B on GSM8K. Not run at full size.
extends: sdar-math
model: {name: nvidia/Nemotron-Labs-Diffusion-8B}
data: {task: gsm8k}
sampling: {max_new_tokens: 512, threshold: 0.9, order: top_probability}
estimator: {name: trajectory}
training: {output_dir: runs/nemotron-gsm8k}
