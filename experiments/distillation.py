"""SmolLM2 learns to decode in fewer passes from itself, and to sort from a causal teacher.

Rates and thresholds are chosen on validation problems. Test problems see only a run's last checkpoint.
"""

from dataclasses import replace

from experiments import _causal_teacher, _fewer_passes
from experiments._harness import start

PARTS = {"fewer_passes": _fewer_passes.summary, "causal_teacher": _causal_teacher.summary}

if __name__ == "__main__":
    experiment = replace(start("distillation", __doc__, [0, 1, 2], arms=list(PARTS)), keep=True)
    parts = {name: PARTS[name](experiment) for name in experiment.arms}
    distilled = parts.get("fewer_passes", {}).get("distill", {})
    headline = {key: distilled[key]["mean"] for key in ("tokens_per_pass_ratio", "accuracy_change") if distilled}
    experiment.summarise(headline | parts)
