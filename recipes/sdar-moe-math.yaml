# SDAR-30B-A3B-Chat on MATH's training set, tested on MATH-500. Not run at full size.
extends: sdar-math
model: {name: JetLM/SDAR-30B-A3B-Chat}
lora: {target_modules: [q_proj, k_proj, v_proj, o_proj]}
sampling: {batch_size: 16}
training:
  output_dir: runs/sdar-moe-math
  positions_per_pass: 4096
  merge_for_rollouts: false  # the weights alone fill most of an 80 GB card
