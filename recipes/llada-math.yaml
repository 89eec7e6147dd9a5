# LLaDA-8B-Instruct on MATH's training set, tested on MATH-500. Not run at full size.
extends: llada-gsm8k
data: {task: math}
training: {output_dir: runs/llada-math}
