"""The path from a row to a graded episode, which training and evaluation share."""
