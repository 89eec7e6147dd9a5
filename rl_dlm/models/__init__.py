"""Checkpoints to `DiffusionLM`. No other folder knows a family's name."""
