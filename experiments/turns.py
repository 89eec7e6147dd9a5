"""Measures an RL step on episodes of four turns beside one on single turns of the same total length.

The model is SmolLM2-135M in blocks of 4. Run it on a quiet machine.
"""

from functools import partial
from typing import Any

from peft import LoraConfig

from experiments._harness import Experiment, Row, over_seeds, start
from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer, load_model
from rl_dlm.analysis.meter import counting_positions
from rl_dlm.analysis.runs import read_metrics

MODEL = {"attention": "block_causal", "block_size": 4, "mask_token": "<empty_output>", "dtype": "float32"}
TURNS, TURN_TOKENS, GROUP = 4, 21, 4
PROMPT = [{"role": "user", "content": "A shop sells 48 boxes in April and half as many in May. How many in all?"}]


def respond(messages: list[Row]) -> list[Row]:
    return [{"role": "user", "content": "Go on."}]


def spread(lengths: list[int], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Gives every episode an advantage, and notes how long they are."""
    lengths += map(len, completion_ids)
    return [index**0.5 for index in range(len(completion_ids))]


def one_step(experiment: Experiment, seed: int, tokens: int, turns: Row) -> Row:
    model, lengths = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", **MODEL), list[int]()
    folder, sampling = experiment.folder / "step", {"max_new_tokens": tokens, "stop_at_eos": False}
    args = DiffusionGRPOConfig(
        folder, sampling=sampling, turns=turns, num_generations=GROUP, prompts_per_step=1, max_steps=1, seed=seed
    )
    trainer = DiffusionGRPOTrainer(
        model, partial(spread, lengths), args, [{"prompt": PROMPT}], peft_config=LoraConfig()
    )
    with counting_positions(model) as (positions, _):
        trainer.train(overwrite=True)
    (line,) = read_metrics(folder)
    seconds = {phase: line[f"seconds/{phase}"] for phase in ("rollout", "update")}
    return {"length": max(lengths), "positions": sum(positions), **seconds, "seconds": sum(seconds.values())}


def both(experiment: Experiment, seed: int) -> Row:
    for _ in range(2):  # a process's first step also grows its heap
        four = one_step(experiment, seed, TURN_TOKENS, {"respond": respond, "max_turns": TURNS})
    arms = {"four_turns": four}
    # The first has the episode's whole length, and the second only its sampled tokens.
    for name, tokens in (("same_length", four["length"]), ("same_sampled", TURNS * TURN_TOKENS)):
        one = one_step(experiment, seed, tokens, {})
        arms[name] = one | {f"{key}_ratio": four[key] / one[key] for key in ("positions", "seconds")}
    return arms


if __name__ == "__main__":
    experiment = start("turns", __doc__, [0, 1, 2])
    experiment.summarise(over_seeds([experiment.map(both, [(seed,)])[0] for seed in experiment.seeds]))
