# RND1-Base on GSM8K, prompted as its authors' demo does. Not run at full size.
model: {name: radicalnumerics/RND1-Base-0910, dtype: bfloat16}
lora: {r: 128, alpha: 64, target_modules: [q_proj, k_proj, v_proj, o_proj]}
data: {task: gsm8k, chat: false, template: "Question: {prompt}\nPut the final answer in \\boxed{}.\nAnswer:"}
rewards:
  - math
  - {name: format, weight: 0.1}
sampling: {max_new_tokens: 256, block_size: 32, steps_per_block: 16, temperature: 0.9, batch_size: 16}
objective: {name: grpo, group_size: 8, updates_per_batch: 2}
training:
  output_dir: runs/rnd1-gsm8k
  prompts_per_step: 16
  learning_rate: 3e-6
  weight_decay: 0.1
  max_grad_norm: 0.2
  max_steps: 2000
  eval_steps: 200
  save_total_limit: 3
  activation_checkpointing: true
  positions_per_pass: 4096
  merge_for_rollouts: false  # the weights alone fill most of an 80 GB card
  deepspeed: zero2
eval:
  sampling: {order: entropy}
