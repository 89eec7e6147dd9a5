"""Evaluates the policy on held-out rows, during a run."""

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import Group
from rl_dlm.episodes.records import sample_record
from rl_dlm.training.algorithm import Algorithm, Step
from rl_dlm.training.setup import UNNAMED
from rl_dlm.training.worker import Summary

PROMPTS_LOGGED = 8


def held_out_metrics(algorithm: Algorithm) -> Step:
    """Returns the metrics of all held-out sets together, of each task, and of each named set under its name."""
    if (worker := (setup := algorithm.setup).worker) is None:
        return Step(algorithm.held_out_losses([]))
    sampled: list[Group] = []
    recipe, together, named, records = setup.recipe, Summary(), dict[str, float](), []
    for name, rows in setup.eval_sets.items():
        examples = {(recipe.training.seed, 0, index): rows[index] for index in ranks.shard(range(len(rows)))}
        groups = worker.sample(recipe.eval_sampling, examples, recipe.eval.samples, grouped=False)
        sampled += groups
        together += (summary := worker.reward(groups))
        logged = (group[0] for group in groups if group[0].key[2] < PROMPTS_LOGGED)
        split = f"eval_{name}" if name else "eval"
        records += ranks.unshard([sample_record(episode, split, setup.backend.policy.tokenizer) for episode in logged])
        if name != UNNAMED:
            named |= {f"{name}_{key}": value for key, value in (summary.metrics | {"rows": len(rows)}).items()}
    figures = together.figures(lambda each: each.metrics | {"rows": len(each.groups)})
    return Step(figures | named | algorithm.held_out_losses(sampled), records)
