"""CRoCoDiL's autoencoder on ModernBERT-base and MiniLM: how much of a question comes back from its latent."""

from collections.abc import Sequence

import numpy as np

from experiments._harness import Experiment, Row, evaluations
from rl_dlm import decode_latents, encode_latents, load_model
from rl_dlm.data.load import load_rows
from rl_dlm.evaluation.intervals import mean_interval
from rl_dlm.recipe.load import load_recipe

RECIPE = "modernbert-crocodil"


def reconstruction(experiment: Experiment, seed: int, data: Sequence[str]) -> Row:
    """The loss with every token masked, and the share of a text's distinct words that decoding brings back."""
    run = experiment.train("sft", RECIPE, f"crocodil-{seed}", seed, *data)
    recipe, model = load_recipe(RECIPE, data), load_model(run / "final")
    texts = [row["completion"] for row in load_rows(recipe.data, "eval")]
    texts = [
        t for t in texts if len(model.tokenizer.encode(t, add_special_tokens=False)) <= recipe.sampling.max_new_tokens
    ]
    latents, result, recalls = encode_latents(model, texts, recipe.sampling), {}, {}
    for name, chosen in (("right", latents), ("other", latents.roll(1, 0)), ("no", latents[:, :0])):
        pairs = zip(texts, decode_latents(model, chosen, recipe.sampling), strict=True)
        words = ((set(text.lower().split()), set(rollout.text.lower().split())) for text, rollout in pairs)
        recalls[name] = np.array([len(wanted & got) / len(wanted) for wanted, got in words])
        result[name] = mean_interval(recalls[name]).columns("words_recovered")
        result[name]["loss"] = evaluations(run, f"eval/loss_{name}_latent")[-1]
    return (
        result | mean_interval(recalls["right"] - recalls["other"]).columns("right_minus_other") | {"texts": len(texts)}
    )
