"""reasoning-gym's problems and graders. All of its code runs in worker processes."""
