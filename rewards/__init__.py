"""Graders and their worker processes. Imports neither torch nor the rest of the package."""
