"""The typed recipe, which is the one config of a run, with its YAML and its overrides."""
