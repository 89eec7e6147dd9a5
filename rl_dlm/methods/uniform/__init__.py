"""Diffusion under uniform noise, as in DiffusionGemma: its sampler, its estimators and its supervised loss."""
