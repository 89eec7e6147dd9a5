# Teaches SmolLM2 to sort five digits, as the teacher of smollm2-distill. With blocks of one token it stays a causal LM.
extends: smollm2-sorting-sft
model: {block_size: 1, dtype: bfloat16}  # use float32 on a CPU without bfloat16 instructions
data: {options: {shuffled: false}}
training: {output_dir: runs/smollm2-sorting-teacher}
