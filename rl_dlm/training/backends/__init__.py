"""A backend runs the policy's passes and updates, in one process or in several."""
