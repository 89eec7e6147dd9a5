# Stable-DiffCoder-8B-Instruct on MBPP, tested on HumanEval. Not run at full size.
extends: sdar-math
model: {name: ByteDance-Seed/Stable-DiffCoder-8B-Instruct}
data: {task: code}
rewards: [code]
sampling: {max_new_tokens: 512}
training: {output_dir: runs/stable-diffcoder-code}
