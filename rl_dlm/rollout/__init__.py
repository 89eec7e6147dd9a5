"""Prompts to rollouts: tokens, and the step that revealed each."""
