"""CRoCoDiL on repeated motifs, against a plain masked model that is trained for about as long."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from experiments._harness import Experiment, Row, evaluations, over_seeds, start, training_seconds
from rl_dlm import Rollout, SamplingConfig, decode_latents, encode_latents, generate, load_model
from rl_dlm.data.load import load_rows
from rl_dlm.data.toy_texts import valid_motif
from rl_dlm.recipe.load import load_recipe

SAMPLES = 1000
STEPS = (1, 2, 4, 8, 32)
PRIOR_STEPS = 16
# Settings count as equal within this much validity, and this share of distinct motifs.
VALIDITY_TOLERANCE, DIVERSITY_TOLERANCE = 0.01, 0.05
PLAIN = ["objective=null", "training.max_steps=7000", "training.eval_steps=null"]
RL = [
    "objective={name: grpo, group_size: 8}",
    "sampling.temperature=1",
    "training.learning_rate=3e-4",
    "training.prompts_per_step=16",
    "training.warmup_steps=5",
    "training.max_steps=90",
    "eval.samples=6",
]
# Chosen on other seeds. One-step rollouts are too far from the ELBO's sampler for full_block to learn from them.
RL_ARMS = {
    "full_block": [
        "sampling.steps_per_block=4",
        "estimator={name: full_block, shared: true, options: {views: 2, mirrored: true, focus: 0.4}}",
    ],
    "trajectory": ["sampling.steps_per_block=1", "estimator=trajectory"],
}


def sampling(steps: int, order: str = "random", **more: object) -> SamplingConfig:
    return SamplingConfig(max_new_tokens=32, block_size=32, steps_per_block=steps, order=order, batch_size=250, **more)


def measured(sample: Callable[[], list[Rollout]], seen: set[str]) -> Row:
    started = time.perf_counter()
    rollouts = sample()
    seconds, texts = time.perf_counter() - started, [rollout.text for rollout in rollouts]
    valid = [text for text, good in zip(texts, valid_motif(texts), strict=True) if good]
    return {
        "validity": len(valid) / len(texts),
        "distinct": len(set(valid)) / max(1, len(valid)),
        "unseen": sum(text not in seen for text in valid) / max(1, len(valid)),
        "cost": float(np.mean([rollout.passes + rollout.extra_passes for rollout in rollouts])),
        "seconds": seconds,
    }


def cheapest(rows: list[Row], target: Row) -> Row | None:
    equal = [
        row
        for row in rows
        if row["validity"] >= target["validity"] - VALIDITY_TOLERANCE
        and row["distinct"] >= target["distinct"] * (1 - DIVERSITY_TOLERANCE)
    ]
    return min(equal, key=lambda row: row["cost"], default=None)


def one_seed(experiment: Experiment, seed: int) -> Row:
    first = experiment.train("sft", "crocodil-tiny", f"autoencoder-{seed}", seed)
    second = experiment.train("sft", "crocodil-tiny-prior", f"prior-{seed}", seed, model=first)
    control = experiment.train("sft", "crocodil-tiny", f"plain-{seed}", seed, *PLAIN)
    model, plain, data = load_model(second / "final"), load_model(control / "final"), load_recipe("crocodil-tiny").data
    seen, held_out = ([row["completion"] for row in load_rows(data, split)] for split in ("train", "eval"))
    rng = torch.Generator().manual_seed(seed)
    true = encode_latents(model, [seen[i] for i in torch.randint(len(seen), (SAMPLES,), generator=rng)], sampling(1))

    def sampler(name: str, steps: int) -> Callable[[], list[Rollout]]:
        if name.startswith("plain"):
            return partial(generate, plain, [""], sampling(steps, name.split()[1]), SAMPLES, seed)
        if name.startswith("Con"):
            latent = {"prior_steps": PRIOR_STEPS, "refresh_after": [steps // 2] * (name == "ConWithinDisc")}
            return partial(generate, model, [""], sampling(steps, temperature=0, latent=latent), SAMPLES, seed)
        latents = true if name == "true latent" else torch.randn(true.shape, generator=rng)
        return partial(decode_latents, model, latents, sampling(steps, temperature=0), seed=seed)

    names = ("plain random", "plain confidence", "ConThenDisc", "ConWithinDisc", "true latent", "Gaussian noise")
    table = {
        name: {
            steps: measured(sampler(name, steps), set(seen)) for steps in STEPS if steps > 1 or name != "ConWithinDisc"
        }
        for name in names
    }
    plains, guided = ([row for name in part for row in table[name].values()] for part in (names[:2], names[2:4]))
    # The most valid plain setting that is as diverse as one token a step in random order, which follows the data.
    diverse = [
        row for row in plains if row["distinct"] >= table["plain random"][32]["distinct"] * (1 - DIVERSITY_TOLERANCE)
    ]
    target = max(diverse, key=lambda row: row["validity"]) | {"distinct": table["plain random"][32]["distinct"]}
    ours, theirs = cheapest(guided, target), cheapest(plains, target)
    decoded = decode_latents(model, encode_latents(model, held_out, sampling(1)), sampling(1, temperature=0))
    return {
        # 0 where no guided setting equals the plain model's best.
        "headline": {
            "cost_ratio": 32 / ours["cost"] if ours else 0.0,
            "cost_ratio_to_cheapest_plain": theirs["cost"] / ours["cost"] if ours and theirs else 0.0,
            "seconds_ratio": table["plain random"][32]["seconds"] / ours["seconds"] if ours else 0.0,
            "plain_validity": target["validity"],
        },
        "reconstructed": float(
            np.mean([rollout.text == text for rollout, text in zip(decoded, held_out, strict=True)])
        ),
        "training_seconds": {
            "guided": training_seconds(first) + training_seconds(second),
            "plain": training_seconds(control),
        },
        "table": table,
    }


def rl(experiment: Experiment, arm: str, seed: int) -> Row:
    model = experiment.folder / f"prior-{seed}"
    run = experiment.train("train", "crocodil-tiny-prior", f"rl-{arm}-{seed}", seed, *RL, *RL_ARMS[arm], model=model)
    before, after = evaluations(run, "eval/reward")
    return {"before": before, "after": after, "change": after - before}


def plot(table: Row, experiment: Experiment) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, rows in table.items():
        cost, validity = ([row[key]["mean"] for row in rows.values()] for key in ("cost", "validity"))
        axes.plot(cost, validity, marker="o", label=name)
    axes.set(xscale="log", xlabel="cost in forward passes, prior and encoder included", ylabel="validity")
    axes.legend(frameon=False)
    figure.savefig(experiment.folder / "validity.png", dpi=130)


if __name__ == "__main__":
    experiment = start("crocodil", __doc__, [0, 1, 2])
    summary = over_seeds(experiment.map(one_seed, [(seed,) for seed in experiment.seeds]))
    summary["rl"] = {arm: over_seeds(experiment.map(rl, [(arm, seed) for seed in experiment.seeds])) for arm in RL_ARMS}
    plot(summary["table"], experiment)
    experiment.summarise({key: cell["mean"] for key, cell in summary["headline"].items()} | summary)
