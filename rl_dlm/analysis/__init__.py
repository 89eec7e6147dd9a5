"""Evaluation, variance comparison, benchmark and plots."""
