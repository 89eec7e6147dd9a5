"""Files, hub sets and generated tasks to prompts."""
