"""Calls a user's function as a reward, under a timeout."""
