# LLaDA2.0-mini on MATH's training set, tested on MATH-500. Not run at full size.
extends: sdar-math
model: {name: inclusionAI/LLaDA2.0-mini}
lora: {target_modules: [q_proj, k_proj, v_proj, o_proj]}
sampling: {steps_per_block: 16}
training: {output_dir: runs/llada2-mini-math}
