"""RL samples episodes, rewards them, and updates the policy on their scores."""
