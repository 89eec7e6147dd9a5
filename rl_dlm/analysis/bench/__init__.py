"""Times rollouts, scoring and whole steps beside plain baselines."""
