# GRPO on sorting five digits, from the model that smollm2-sorting-sft leaves. Sized for one CPU core.
model: {name: runs/smollm2-sorting-sft/final}
lora: {r: 16}
data: {task: sorting, chat: false, max_eval_rows: 200}
rewards:
  - {name: match, options: {partial: true}}
sampling: {max_new_tokens: 10, temperature: 0.9, order: top_probability}
estimator: {name: trajectory}
objective: {name: grpo, group_size: 8}
training:
  output_dir: runs/smollm2-sorting
  prompts_per_step: 8
  learning_rate: 4e-4
  warmup_steps: 3
  max_steps: 36
  eval_steps: 12
  save_steps: 6
  save_total_limit: 1
eval:
  sampling: {temperature: 0, order: confidence}
