# Converts the causal LM that smollm2-sums-causal leaves to block diffusion, as the start of smollm2-fewer-passes.
extends: smollm2-sums-causal
model: {name: runs/smollm2-sums-causal/final, block_size: 32, block_origin: prompt_end}
sampling: {max_new_tokens: 32}
training: {output_dir: runs/smollm2-sums-blocks, max_steps: 600}
