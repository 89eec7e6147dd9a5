# Adapts ModernBERT with DSL on GSM8K's short questions, in the time of modernbert-questions. Sized for one CPU core.
extends: modernbert-questions
sampling: {block_size: null, steps_per_block: null, order: tempered, sde: {solver: ancestral, passes: 9, eta: 0.5}}
objective: {name: dsl, tied: true, token_prior: frequency, snr_per: text}
training: {output_dir: runs/modernbert-dsl, max_steps: 750}
