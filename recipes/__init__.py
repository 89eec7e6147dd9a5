"""Recipes that run by name."""
