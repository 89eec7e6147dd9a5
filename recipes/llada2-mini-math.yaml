# LLaDA2.0-mini on MATH's training set, tested on MATH-500. Not run at full size.
model: {name: inclusionAI/LLaDA2.0-mini, dtype: bfloat16}
lora: {r: 128, alpha: 64, target_modules: [q_proj, k_proj, v_proj, o_proj]}
data: {task: math}
rewards:
  - math
  - {name: format, weight: 0.1}
sampling: {max_new_tokens: 1024, steps_per_block: 16, temperature: 0.9}
objective: {name: grpo, group_size: 8, updates_per_batch: 2}
training:
  output_dir: runs/llada2-mini-math
  prompts_per_step: 16
  learning_rate: 3e-6
  weight_decay: 0.1
  max_grad_norm: 0.2
  max_steps: 2000
  eval_steps: 200
  save_total_limit: 3
  activation_checkpointing: true
  deepspeed: zero2
