# GRPO on word problems with a calculator, from the model that smollm2-calculator-sft leaves. Sized for one CPU core.
model: {name: runs/smollm2-calculator-sft/final, dtype: bfloat16}  # use float32 on a CPU without bfloat16 instructions
lora: {r: 16}
data:
  task: arithmetic
  options: {train_rows: 4000, validation_rows: 100, test_rows: 200}
  system: Answer with a number.
rewards: [match]
sampling: {max_new_tokens: 16, temperature: 0.9}
turns: {respond: calculator, max_turns: 3}
objective: {name: grpo, group_size: 4}
training:
  output_dir: runs/smollm2-calculator
  prompts_per_step: 8
  learning_rate: 5e-4
  lr_scheduler_type: linear
  warmup_steps: 2
  max_steps: 64
  save_steps: 8
  save_total_limit: 1
