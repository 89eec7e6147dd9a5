# DSL adaptation of the model that grammar-tiny-sft leaves, evaluated with the SDE sampler.
model: {name: runs/grammar-tiny-sft/final}
data: {task: grammar}
rewards: [rl_dlm.data.toy_texts:valid_story]
sampling: {max_new_tokens: 32, temperature: 0, sde: {solver: heun, passes: 9, eta: 0.3}, batch_size: 512}
objective: {name: dsl}
training:
  output_dir: runs/dsl-tiny
  prompts_per_step: 32
  learning_rate: 2e-3
  lr_scheduler_type: linear
  warmup_steps: 20
  max_steps: 800
  save_steps: 800
eval:
  measures: [length, repetition, distinct, correction]
