# DSL adaptation of LLaDA-8B-Instruct on FineWeb-Edu, with the paper's settings. Not run at full size.
model: {name: GSAI-ML/LLaDA-8B-Instruct, dtype: bfloat16}
data:
  task: text
  train: {name: HuggingFaceFW/fineweb-edu, config: sample-10BT, split: 'train[:600000]'}
  holdout: 200
sampling: {max_new_tokens: 4095, block_size: 32}
objective: {name: dsl}
training:
  output_dir: runs/dsl-llada
  prompts_per_step: 512
  gradient_accumulation_steps: 16
  learning_rate: 2e-5
  warmup_steps: 100
  weight_decay: 0.1
  max_steps: 1000
  save_steps: 250
  save_total_limit: 2
  activation_checkpointing: true
  deepspeed: zero3
eval:
  sampling: {max_new_tokens: 256, block_size: null, temperature: 0, sde: {passes: 17}}
  measures: [length, repetition, distinct, perplexity, correction]
