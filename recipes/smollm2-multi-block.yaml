# MultiTF on the model that smollm2-orders-sft leaves, evaluated with MultiBD. Sized for one CPU core.
extends: smollm2-orders-sft
model: {name: runs/smollm2-orders-sft/final}
sampling: {multi_block: {slots: 2, add_threshold: null}}
objective: {name: multi_tf, largest_group: 2, round_up: true}
training: {output_dir: runs/smollm2-multi-block, max_steps: 300}
