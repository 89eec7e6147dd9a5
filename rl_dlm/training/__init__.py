"""The RL and supervised trainers, and their run folders."""
