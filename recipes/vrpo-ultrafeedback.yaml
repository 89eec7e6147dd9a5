# VRPO on UltraFeedback's pairs, for `rl-dlm sft`. Not run at full size. The paper trains all weights on private pairs.
model: {name: GSAI-ML/LLaDA-8B-Instruct, dtype: bfloat16}
lora: {r: 128, alpha: 64}
data: {task: preference, train: trl-lib/ultrafeedback_binarized, eval: trl-lib/ultrafeedback_binarized, max_eval_rows: 500}
sampling: {max_new_tokens: 1024, block_size: 32}
estimator: {name: sequence, options: {draws: 8}}
objective: {name: vrpo, beta: 0.2, sft_weight: 0.05}
training:
  output_dir: runs/vrpo-ultrafeedback
  prompts_per_step: 64
  learning_rate: 5e-6  # ten times the authors' rate, which is for all weights
  lr_scheduler_type: cosine
  warmup_steps: 15
  adam_beta2: 0.95
  weight_decay: 0.01
  max_steps: 900
  eval_steps: 100
  save_total_limit: 3
  activation_checkpointing: true
  deepspeed: zero2
