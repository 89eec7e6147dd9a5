"""Evaluates a model, on a recipe's held-out rows or on lm-eval's tasks."""
