# GRPO on sorting five digits, from the model that smollm2-sorting-sft leaves. Sized for one CPU core.
model: {name: runs/smollm2-sorting-sft/final}
lora: {r: 16}
data: {task: sorting, chat: false, max_eval_rows: 200}
rewards:
  - {name: match, options: {partial: true}}
# An answer has 10 tokens. The rest of its last block is graded too, or nothing would keep the stop token in place.
sampling: {max_new_tokens: 12, temperature: 0.9}
objective: {name: grpo, group_size: 8}
training:
  output_dir: runs/smollm2-sorting
  prompts_per_step: 8
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 3
  max_steps: 48
  eval_steps: 16
  save_steps: 6
  save_total_limit: 1
