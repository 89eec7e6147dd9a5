"""RL on a pretrained model: SmolLM2-135M-Instruct learns to sort five digits, from a warm start on the format alone.

Every arm starts from one warm start, and gets the same prompts and as many rollouts. No test problem's digits are in
training, in any order. A second start continues the first.
"""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from experiments._comparison import ARMS, FEW_SEEDS, Comparison, plot
from experiments._harness import start
from rl_dlm.data.load import load_rows
from rl_dlm.recipe.load import load_recipe

RECIPE = "smollm2-sorting"
RATES = (5e-4, 1e-3)
# The arms that get every seed. The others get the first few.
MAIN_ARMS = ("full_block", "random_block")


def _ends_only(digits: list[str]) -> list[str]:
    rest = list(digits)
    rest.remove(min(digits))
    rest.remove(max(digits))
    return [min(digits), *rest, max(digits)]


def _one_bubble_pass(digits: list[str]) -> list[str]:
    digits = list(digits)
    for at in range(len(digits) - 1):
        digits[at : at + 2] = sorted(digits[at : at + 2])
    return digits


# Rules that do not solve the task.
RULES: dict[str, Callable[[list[str]], list[str]]] = {
    "copy": list,
    "reverse": lambda digits: digits[::-1],
    "one pass of bubble sort": _one_bubble_pass,
    "smallest first, largest last, the rest as given": _ends_only,
}


def rule_accuracies(split: str) -> dict[str, float]:
    rows = load_rows(load_recipe(RECIPE, [f"data.eval_split={split}"]).data, "eval")
    problems = [[character for character in row["prompt"] if character.isdigit()] for row in rows]
    return {name: fmean(rule(digits) == sorted(digits) for digits in problems) for name, rule in RULES.items()}


def summarise(comparison: Comparison) -> None:
    validation, test = rule_accuracies("validation"), rule_accuracies("test")
    rule, summary = max(validation, key=validation.__getitem__), comparison.summary()
    controls = {"simple_rule": test[rule], "rule": rule, "rules": test}
    comparison.experiment.summarise({"after": summary.get("full_block")} | summary | controls)
    if runs := comparison.runs():
        plot(runs, comparison.experiment.folder / "learning-curves.png")


if __name__ == "__main__":
    experiment = replace(start("pretrained", __doc__, range(8), arms=list(ARMS)), keep=True)
    comparison = Comparison(experiment, RECIPE, RATES)
    summarise(comparison)
    for arm in experiment.arms:
        comparison.run(arm, experiment.seeds if arm in MAIN_ARMS else experiment.seeds[:FEW_SEEDS])
        summarise(comparison)
