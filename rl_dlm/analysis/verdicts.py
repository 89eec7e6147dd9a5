"""Judges a short RL run from its lines of metrics. Each check sets a 95% interval against a limit."""

from collections.abc import Mapping, Sequence
from math import hypot
from typing import Literal, NamedTuple

import numpy as np

from rl_dlm.evaluation.intervals import Interval, mean_interval, share_interval
from rl_dlm.runs.signs import LARGE_GAP
from rl_dlm.training.metrics.usage import step_seconds

Line = Mapping[str, float]
Outcome = Literal["ok", "wrong", "unclear"]

# Other prompts and decoding settings move accuracy by a few points. A wrong template or mask token costs far more.
ACCURACY_MARGIN = 0.1
# Rules of thumb, which no GPU has yet confirmed.
LEAST_UTILISATION, LEAST_SPREAD_SHARE = 0.15, 0.1
# The allocator needs room for its gaps, and cuBLAS a workspace that the dry run does not count.
FULLEST, ESTIMATE_MARGIN, WORKSPACE_GB = 0.9, 0.15, 0.1


class Verdict(NamedTuple):
    check: str
    outcome: Outcome
    value: float | None
    low: float | None
    high: float | None
    meaning: str
    """What the figure is, and what it is held against."""
    advice: str | None
    """What to do, unless it is ok."""


def _verdict(check: str, outcome: Outcome, figure: Interval | None, meaning: str, wrong: str, unclear: str) -> Verdict:
    advice = {"ok": None, "wrong": wrong, "unclear": unclear}[outcome]
    value, low, high = figure or (None, None, None)
    return Verdict(check, outcome, value, low, high, meaning, advice)


def _side(figure: Interval | None, limit: float, above: Outcome = "ok", below: Outcome = "wrong") -> Outcome:
    """Returns the outcome for the side of `limit` that the whole interval lies on."""
    if figure is None or figure.low is None or figure.high is None:
        return "unclear"
    return above if figure.low >= limit else below if figure.high < limit else "unclear"


def _no_fall(change: Interval | None) -> Outcome:
    if change is None or change.high is None or change.low == change.high == 0:  # a constant says nothing
        return "unclear"
    return "wrong" if change.high < 0 else "ok"


def _change(before: Interval, after: Interval) -> Interval:
    """Computes the difference of two independent figures from their intervals, by Newcombe's method."""
    change = after.value - before.value
    if before.low is None or before.high is None or after.low is None or after.high is None:
        return Interval(change, None, None)
    down, up = (
        hypot(after.value - after.low, before.high - before.value),
        hypot(after.high - after.value, before.value - before.low),
    )
    return Interval(change, change - down, change + up)


def _mean(values: Sequence[float]) -> Interval | None:
    return mean_interval(values) if values else None


def _each(lines: Sequence[Line], name: str) -> list[float]:
    return [line[name] for line in lines if name in line]


def _accuracies(lines: Sequence[Line]) -> list[Interval]:
    evaluations = (line for line in lines if "eval/accuracy" in line)
    return [share_interval(np.full(int(line["eval/rows"]), line["eval/accuracy"])) for line in evaluations]


MORE_STEPS, MORE_ROWS = "Raise training.max_steps.", "Raise data.max_eval_rows."
NO_ACCURACY = "List a reward with verdicts, such as math."


def accuracy(lines: Sequence[Line], published: float | None, source: str) -> Verdict:
    before, meaning = next(iter(_accuracies(lines)), None), "Held-out accuracy before training"
    if published is None:
        unclear = "Give the model's own figure with --published." if before else NO_ACCURACY
        return _verdict("accuracy", "unclear", before, f"{meaning}. No published figure is known.", "", unclear)
    least = published - ACCURACY_MARGIN
    meaning += f". It should be above {least:.3f}, {100 * ACCURACY_MARGIN:.0f} points below {published:.3f}: {source}."
    wrong = (
        "Read the completions in samples.jsonl. Garbled text points to the checkpoint, model.mask_token or data.chat; "
        "sound text with no boxed answer, to data.template or sampling.max_new_tokens."
    )
    return _verdict("accuracy", _side(before, least), before, meaning, wrong, MORE_ROWS if before else NO_ACCURACY)


def speed(lines: Sequence[Line], matmul_flops: float) -> Verdict:
    """Judges each batch with its updates, but for the first, which pays for warming up."""
    steps = [line for line in lines if line["step"]]
    starts = [index for index, line in enumerate(steps) if line["seconds/rollout"]]
    batches = [steps[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)][1:]
    rates = [
        np.average([line.get("flops_per_second", 0) for line in batch], weights=list(map(step_seconds, batch)))
        for batch in batches
    ]
    share = _mean([rate / matmul_flops for rate in rates])
    seconds = {p: sum(_each(steps, f"seconds/{p}")) / len(steps) for p in ("rollout", "reward", "update")}
    meaning = (
        f"FLOPs a second, as a share of this device's {matmul_flops / 1e12:.3g} TFLOP/s in a plain matrix product. "
        f"It should be above {LEAST_UTILISATION}. Seconds a step: "
        f"{', '.join(f'{phase} {value:.3g}' for phase, value in seconds.items())}. "
        f"Tokens a second: {np.mean(_each(steps, 'tokens_per_second')):,.0f}."
    )
    wrong = {
        "rollout": "Sampling takes longest. Raise sampling.batch_size and training.prompts_per_step, or try "
        "sampling.compile=true.",
        "reward": "Grading takes longest. Look at the rewards, and at how many CPU cores the run has.",
        "update": "The update takes longest. Raise training.positions_per_pass, and leave offload_optimizer off.",
    }[max(seconds, key=seconds.__getitem__)]
    wrong += " Check that model.dtype is bfloat16, and that nothing else uses the device."
    return _verdict("speed", _side(share, LEAST_UTILISATION), share, meaning, wrong, MORE_STEPS)


def memory(peak_gb: float | None, estimate_gb: float | None, capacity_gb: float | None) -> Verdict:
    """`peak_gb` is None on a device that does not count its tensors' bytes."""
    limits = {"the device's memory": capacity_gb and FULLEST * capacity_gb}
    limits["the dry run's estimate"] = estimate_gb and (1 + ESTIMATE_MARGIN) * estimate_gb + WORKSPACE_GB
    known = {name: limit for name, limit in limits.items() if limit}
    meaning = f"Peak GB of tensors. The dry run gave {estimate_gb or 'no estimate'}."
    meaning += "".join(f" By {name}, it should be below {limit:.3g}." for name, limit in known.items())
    outcome: Outcome = "unclear" if not (peak_gb and known) else "ok" if peak_gb <= min(known.values()) else "wrong"
    wrong = (
        "Lower sampling.batch_size or training.positions_per_pass, or set training.merge_for_rollouts=false. If "
        "peak_memory_gb grows from step to step, look for a reward that keeps tensors."
    )
    figure = Interval(peak_gb, None, None) if peak_gb else None
    return _verdict("memory", outcome, figure, meaning, wrong, "Run this on the GPU that will train.")


def sampler_gap(lines: Sequence[Line]) -> Verdict:
    """Judges the later half of the batches, since a sampler that lags behind the policy starts level with it."""
    gaps = _each(lines, "sampler_gap")
    gap = _mean(gaps[len(gaps) // 2 :])
    meaning = f"Nats a token between the sampler and the policy. It should be below {LARGE_GAP}."
    wrong = (
        "The rollouts are not from the policy. Try an estimator.cache equal to sampling.cache, "
        "sampling.engine=builtin, sampling.compile=false and training.merge_for_rollouts=false in turn."
    )
    return _verdict("sampler_gap", _side(gap, LARGE_GAP, "wrong", "ok"), gap, meaning, wrong, MORE_STEPS)


def spread(lines: Sequence[Line], groups_a_batch: int) -> Verdict:
    share = share_interval(1 - np.repeat(_each(lines, "no_spread_share"), groups_a_batch))
    meaning = f"The share of groups whose rewards differ, and give a gradient. It should be above {LEAST_SPREAD_SHARE}."
    wrong = (
        "Read samples.jsonl. If all completions fail, use a warm start or a partial reward; if all pass, harder "
        "prompts. A higher sampling.temperature or objective.group_size also helps."
    )
    return _verdict("reward_spread", _side(share, LEAST_SPREAD_SHARE), share, meaning, wrong, MORE_STEPS)


FELL = "Lower training.learning_rate, and look in metrics.jsonl for a grad_norm or clip_share that jumps."


def _later_less_earlier(values: Sequence[float]) -> Interval | None:
    early, late = _mean(values[: len(values) // 2]), _mean(values[len(values) // 2 :])
    return _change(early, late) if early and late else None


def reward(lines: Sequence[Line]) -> Verdict:
    change = _later_less_earlier(_each(lines, "reward"))
    meaning = "The later half of the batches' reward less the earlier half's. It should show no fall."
    return _verdict(
        "reward_change", _no_fall(change), change, meaning, FELL, "It takes more steps, and a reward that varies."
    )


def divergence(lines: Sequence[Line]) -> Verdict:
    divergences = _each(lines, "teacher_divergence")
    outcome = _no_fall(_later_less_earlier([-each for each in divergences]))
    meaning = "The later half of the batches' teacher_divergence less the earlier half's. It should show no rise."
    return _verdict("divergence_change", outcome, _later_less_earlier(divergences), meaning, FELL, MORE_STEPS)


def accuracy_change(lines: Sequence[Line]) -> Verdict:
    accuracies = _accuracies(lines)
    change = _change(accuracies[0], accuracies[-1]) if accuracies[1:] else None
    meaning = "Held-out accuracy after training less that before. It should show no fall."
    return _verdict("accuracy_change", _no_fall(change), change, meaning, FELL, NO_ACCURACY)
