"""Measures a run's steps, and logs and shows them."""
