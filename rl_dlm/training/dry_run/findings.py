"""Puts a dry run's report into words."""

from typing import Any

import yaml

from rl_dlm.errors import UserError, printable
from rl_dlm.training.dry_run.gpus import USABLE


def _verdict(report: dict[str, Any]) -> str:
    gpu, peak = report["gpu"], report["memory_gb"]["peak"]
    return (
        f"The run {'fits' if report['fits'] else 'does not fit'} the {gpu['name']}: its peak is {peak:.3g} GB, "
        f"and {USABLE * gpu['memory_gb']:.3g} of the card's {gpu['memory_gb']:g} GB can be used."
    )


def require_fit(report: dict[str, Any]) -> None:
    """Raises an error if the run would not fit the GPU."""
    if report.get("fits") is False:
        raise UserError(
            f"{_verdict(report)} Try training.activation_checkpointing=true, a lower sampling.batch_size, LoRA, or "
            "training.deepspeed=zero3 with more --processes. To size it for another card, pass --gpu."
        )


def _time(report: dict[str, Any]) -> list[str]:
    flops = report["flops"]
    return [
        f"A step takes up to {flops['step']:.3g} FLOPs: {flops['rollout']:.3g} to sample, and "
        f"{flops['update']:.3g} to update. An evaluation takes {flops['evaluation']:.3g}.",
        "Estimated seconds for a step's parts, and for an evaluation. Each takes the longer of the two:",
        *(f"  {name:<10} GPU {each['gpu']:9.1f}  host {each['host']:9.1f}" for name, each in report["seconds"].items()),
        f"The run takes {report['hours']:,.1f} hours on {report['processes']} device(s), with this machine as the host "
        f"and {report['utilisation']:.0%} of {report['device_flops'] / 1e12:.3g} TFLOP/s on the "
        f"{report['gpu']['name']}. Grading and saving come on top.",
    ]


def findings(report: dict[str, Any]) -> list[str]:
    """Describes a report, but for its recipe, in lines of text."""
    lines = []
    if rows := report.get("rows"):
        lines.append(f"{rows['train']:,} training rows, {rows['eval']:,} held out.")
    if tokens := report.get("prompt_tokens"):
        real = f"Prompts have {tokens['mean']:g} tokens on average, and at most {tokens['longest']:,}."
        guessed = f"Every prompt is taken to have {tokens['longest']:,} tokens, the most that is allowed."
        lines.append(real if tokens["of_data"] else guessed)
    if disk := report.get("disk_gb"):
        lines.append(f"Estimated GB of tensors on each of {report['processes']} device(s):")
        lines += [f"  {name:<10} {value:9.3f}" for name, value in report["memory_gb"].items()]
        lines += [_verdict(report)] if "fits" in report else []
        lines.append(f"A checkpoint takes {disk['checkpoint']:,g} GB of disk, and the run up to {disk['run']:,g} GB.")
    else:
        lines.append("No estimate of memory or time.")
    if "flops" in report:
        lines += _time(report)
    if report["not_checked"]:
        lines += ["Not checked:", *(f"  {' '.join(printable(note).split())}" for note in report["not_checked"])]
    return lines


def describe(report: dict[str, Any]) -> str:
    """Writes the resolved recipe as YAML that loads again as it stands, with the findings as comments."""
    text = yaml.safe_dump(report["recipe"], sort_keys=False, allow_unicode=True)
    return text + "\n".join(f"# {line}" for line in findings(report))
