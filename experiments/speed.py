"""The figures of docs/performance.md. Run it on a quiet machine."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

from experiments._harness import Row
from rl_dlm import load_model
from rl_dlm.analysis.bench import Workload, run_bench
from rl_dlm.analysis.config import BenchConfig
from rl_dlm.analysis.meter import measure
from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.episodes import encode_rows
from rl_dlm.models.config import LoraSettings
from rl_dlm.models.lora import add_lora, lora_config

SETTING = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "attention": "block_causal",
    "dtype": "bfloat16",
    **{"prompts": 1, "group_size": 8, "prompt_tokens": 128, "new_tokens": 128, "block_size": 32, "steps_per_block": 8},
    **{"lora_rank": 16, "positions_per_pass": 8192, "repeats": 1},
}


def bench(**changes: Any) -> list[Row]:
    return list(run_bench(BenchConfig(**SETTING | changes)))


def workload(**changes: Any) -> Workload:
    config = BenchConfig(**SETTING | changes)
    settings = {"attention": config.attention, "block_size": config.block_size, "logit_shift": False, "mask_token": 1}
    model = load_model(config.model, dtype=config.dtype, **settings)
    add_lora(model, lora_config(model, LoraSettings(r=config.lora_rank)))
    return Workload(model, config)


def scoring(**changes: Any) -> Row:
    work = workload(**changes)
    return measure(work.model, lambda: work.score(work.texts), 1)._asdict()


def memory() -> Row:
    """A pass holds one view of each completion: at the default, a bidirectional one would take 14 GB here."""
    return {
        f"{pattern}, {128 // size} blocks": scoring(attention=pattern, block_size=size, positions_per_pass=2048)
        for pattern in ("block_causal", "bidirectional")
        for size in (32, 8)
    }


def scaling() -> Row:
    result = {}
    for prompts in (1, 10):
        work = workload(prompts=prompts, new_tokens=32)
        data = DataConfig(task="countdown", options={"train_rows": 2000 * prompts})
        parts = {
            "rollout": work.rollout,
            "scoring": partial(work.score, work.texts),
            "data": lambda: encode_rows(load_rows(data, "train"), work.model.tokenizer, data),  # noqa: B023
        }
        result |= {f"{name} x{prompts}": measure(work.model, part, 1)._asdict() for name, part in parts.items()}
    return result


PARTS = {
    "rollout": partial(bench, only=["rollout"], repeats=3),
    "scoring": partial(bench, only=["scoring", "one_pass"], repeats=3),
    "step": partial(bench, only=["step"]),
    "bidirectional": partial(bench, only=["rollout"], attention="bidirectional"),
    "scoring_256": partial(bench, only=["one_pass"], prompt_tokens=100, new_tokens=256, repeats=3),
    "scoring_1024": partial(bench, only=["one_pass"], prompt_tokens=100, new_tokens=1024, group_size=2, repeats=3),
    "memory": memory,
    "scaling": scaling,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("runs/speed"))
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    summary = {}
    for name in given.only:
        summary[name] = PARTS[name]()
        (given.output / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        print(name, json.dumps(summary[name]), flush=True)
