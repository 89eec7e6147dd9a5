# Fast-dLLM v2 7B on GSM8K. Not run at full size.
extends: nemotron-gsm8k
model: {name: Efficient-Large-Model/Fast_dLLM_v2_7B}
sampling: {sub_block_size: 8}
training: {output_dir: runs/fast-dllm-gsm8k}
