# Converts a small causal LM to block diffusion, and teaches it the form of a calculator call, but not which call to make.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  attention: block_causal
  block_size: 4
  dtype: bfloat16  # use float32 on a CPU without bfloat16 instructions
  mask_token: <empty_output>  # a special token that chat text never holds
lora: {r: 16}
data:
  task: arithmetic
  options: {completion: random_call, train_rows: 4000, validation_rows: 100, test_rows: 200}
  system: Answer with a number.
  eval_split: validation
rewards: [match]
sampling: {max_new_tokens: 16}
turns: {respond: calculator, max_turns: 3}  # SmolLM2's chat template has no place for tools
training:
  output_dir: runs/smollm2-calculator-sft
  prompts_per_step: 16
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 5
  max_steps: 100
