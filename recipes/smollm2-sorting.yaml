# GRPO on sorting five digits, from the model that smollm2-sorting-sft leaves. Sized for one CPU core.
model: {name: runs/smollm2-sorting-sft/final}
lora: {r: 16}
data: {task: sorting, chat: false}
rewards:
  - {name: match, options: {partial: true}}
sampling: {max_new_tokens: 10, temperature: 0.9, order: random}
estimator: {name: full_block, shared: true, options: {views: 2, mirrored: true, focus: 0.4}}
objective: {name: grpo, group_size: 8}
training:
  output_dir: runs/smollm2-sorting
  prompts_per_step: 8
  learning_rate: 4e-4
  warmup_steps: 3
  max_steps: 60
  save_steps: 10
  save_total_limit: 1
eval:
  sampling: {temperature: 0, order: confidence}
