# A tiny bidirectional masked model of a small grammar.
model: {name: tiny, attention: bidirectional}
data: {task: grammar}
rewards: [rl_dlm.data.toy_texts:valid_story]
sampling: {max_new_tokens: 32, block_size: 32, steps_per_block: 16, order: random, batch_size: 512}
training:
  output_dir: runs/grammar-tiny-sft
  prompts_per_step: 32
  learning_rate: 2e-3
  warmup_steps: 30
  max_steps: 1000
  save_steps: 1000
eval:
  sampling: {temperature: 1}  # with no prompt, greedy texts would all be alike
