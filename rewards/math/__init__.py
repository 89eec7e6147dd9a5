"""The `math` reward: it reads an answer and a gold, and compares them by the gold's kind."""
