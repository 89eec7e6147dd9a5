# The model that smollm2-sums-blocks leaves learns from its own later steps to need fewer passes. Sized for one CPU core.
extends: smollm2-sums-blocks
model: {name: runs/smollm2-sums-blocks/final}
teacher: self
sampling: {threshold: 0.95, temperature: 0}
estimator: {name: all_masked, options: {steps: 3}}
objective: {name: distill, beta: 0, entropy_weight: 1, correct_only: true}
training: {output_dir: runs/smollm2-fewer-passes, learning_rate: 5e-4, max_steps: 360}
