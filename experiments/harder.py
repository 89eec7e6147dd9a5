"""The estimators on two tasks that are harder than sorting, each from one warm start and at its recipe's learning rate.

ModernBERT, which is bidirectional, solves 4x4 Sudoku. SmolLM2 writes out a sum step by step, over 6 or 7 blocks.
A second start continues the first.
"""

from dataclasses import replace

from experiments._comparison import Comparison
from experiments._harness import start
from rl_dlm.recipe.load import load_recipe

RECIPES = ("modernbert-sudoku", "smollm2-sums")
ARMS = ("full_block", "random_block", "trajectory")

if __name__ == "__main__":
    experiment = replace(start("harder", __doc__, range(2), arms=ARMS), keep=True)
    comparisons = [Comparison(experiment, name, [load_recipe(name).training.learning_rate]) for name in RECIPES]
    for comparison in comparisons:
        for arm in experiment.arms:
            comparison.run(arm, experiment.seeds)
            experiment.summarise({each.recipe: each.summary() for each in comparisons})
