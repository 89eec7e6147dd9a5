# Continues ModernBERT as a masked diffusion model on GSM8K's short questions: the baseline of DSL and CRoCoDiL.
model: {name: answerdotai/ModernBERT-base, dtype: bfloat16}
lora: {r: 32}
data:
  task: text
  train: {name: openai/gsm8k, config: main}
  eval: {name: openai/gsm8k, config: main}
  columns: {text: question}
  max_eval_rows: 48
sampling: {max_new_tokens: 48, block_size: 48, steps_per_block: 16, order: random}
training:
  output_dir: runs/modernbert-questions
  prompts_per_step: 8
  learning_rate: 5e-4
  lr_scheduler_type: linear
  warmup_steps: 10
  max_steps: 1000
  save_steps: 200
  save_total_limit: 1
eval:
  sampling: {temperature: 0.7}
  measures: [length, repetition, distinct, copying, perplexity]
  perplexity_model: openai-community/gpt2
