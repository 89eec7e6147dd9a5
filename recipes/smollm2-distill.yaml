# The model that smollm2-sorting-sft leaves learns to sort from the causal LM of smollm2-sorting-teacher. Sized for one CPU core.
model: {name: runs/smollm2-sorting-sft/final, dtype: bfloat16}  # use float32 on a CPU without bfloat16 instructions
teacher: {name: runs/smollm2-sorting-teacher/final}
lora: {r: 16}
data: {task: sorting, chat: false, max_eval_rows: 200}
rewards: [match]  # only logged
sampling: {max_new_tokens: 12, temperature: 0.9}
objective: {name: distill, beta: 0}
training:
  output_dir: runs/smollm2-distill
  prompts_per_step: 8
  learning_rate: 2e-3
  lr_scheduler_type: linear
  warmup_steps: 3
  max_steps: 46
