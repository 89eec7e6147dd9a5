# Dream-7B-Instruct on GSM8K. Not run at full size.
extends: llada-gsm8k
model: {name: Dream-org/Dream-v0-Instruct-7B}
training: {output_dir: runs/dream-gsm8k}
