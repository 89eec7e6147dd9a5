"""RL post-training for masked diffusion language models."""
