# LLaDA-8B-Instruct on MBPP, tested on HumanEval. Not run at full size.
extends: llada-gsm8k
data: {task: code}
rewards: [code]
training: {output_dir: runs/llada-code}
