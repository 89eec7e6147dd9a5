"""Argument parsing. Commands import torch only once they need it."""
