# Teaches SmolLM2 worked sums as a causal LM, which smollm2-sums-blocks then converts.
extends: smollm2-sums-sft
model: {block_size: 1}
training: {output_dir: runs/smollm2-sums-causal, lr_scheduler_type: linear, max_steps: 100, eval_steps: null}
eval: {stop_at_accuracy: null}
