"""Rollouts to plans, and the scorer that runs them."""
