"""TRL's trainer and config, as an adapter that builds a recipe. Nothing below it knows TRL's names."""
