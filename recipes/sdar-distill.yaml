# SDAR-8B-Chat learns from Qwen3-14B, which has its vocabulary, on MATH's training prompts. Not run at full size.
extends: sdar-math
teacher: {name: Qwen/Qwen3-14B}
rewards: [math]  # only logged
sampling: {temperature: 1.0, batch_size: 16}  # so that an evaluation fits an H100 beside the teacher
objective: {name: distill, beta: 0, group_size: 1, updates_per_batch: 1}
training: {output_dir: runs/sdar-distill, prompts_per_step: 64, learning_rate: 1e-5, max_grad_norm: 1.0, max_steps: 500, eval_steps: 100}
