"""The figures of docs/performance.md. Run it on a quiet machine."""

import argparse
import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from experiments._harness import Row
from rl_dlm import load_model
from rl_dlm.analysis.bench.config import BenchConfig
from rl_dlm.analysis.bench.measurements import run_bench
from rl_dlm.analysis.bench.workload import Workload
from rl_dlm.analysis.meter import Work, measure
from rl_dlm.data.config import DataConfig
from rl_dlm.data.load import load_rows
from rl_dlm.episodes.examples import encode_rows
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
    return measure(work.model, {"scoring": partial(work.score, work.texts)}, 1)["scoring"].figures()


def memory() -> Row:
    """A pass holds one view of each completion: at the default, a bidirectional one would take 14 GB here."""
    return {
        f"{pattern}, {128 // size} blocks": scoring(attention=pattern, block_size=size, positions_per_pass=2048)
        for pattern in ("block_causal", "bidirectional")
        for size in (32, 8)
    }


def questions(folder: Path, rows: int) -> DataConfig:
    """A file of word problems, about as long as GSM8K's."""
    file = folder / f"{rows}.jsonl"
    prompts = (f"A farm has {row} hens, and each lays three eggs a day. " * 4 for row in range(rows))
    file.write_text("".join(json.dumps({"prompt": prompt, "answer": "3"}) + "\n" for prompt in prompts))
    return DataConfig(train=str(file))


def prepare(data: DataConfig, tokenizer: Any) -> None:
    encode_rows(load_rows(data, "train"), tokenizer, data)


def repeat(work: Work, times: int) -> None:
    for _ in range(times):
        work()


def scaling() -> Row:
    """Ten times the size once, against the size ten times over: equal work, so both meet the same noise."""
    model = workload().model
    works: dict[str, Work] = {}
    with TemporaryDirectory() as folder:
        for size in (1, 10):
            # With 32 new tokens ten groups fit one scoring pass, so chunking caps nothing.
            work = Workload(model, BenchConfig(**SETTING | {"prompts": size, "new_tokens": 32}))
            data = partial(prepare, questions(Path(folder), 3000 * size), model.tokenizer)
            parts = {"rollout": work.rollout, "scoring": partial(work.score, work.texts), "data": data}
            works |= {f"{name}, size {size}": partial(repeat, part, 10 // size) for name, part in parts.items()}
        return {name: reading.figures() for name, reading in measure(model, dict(sorted(works.items())), 3).items()}


def merging() -> Row:
    """A bfloat16 rollout with rank 128, merging included, beside one whose merge rounds to the nearest."""
    work = workload(lora_rank=128, new_tokens=32)

    def nearest() -> None:
        with patch("rl_dlm.models.merging.round_stochastically", lambda exact, _: exact.bfloat16()):
            work.rollout()

    def unmerged() -> None:
        with patch("rl_dlm.analysis.bench.workload.lora_merged", nullcontext):
            work.rollout()

    read = measure(work.model, {"stochastic": work.rollout, "nearest": nearest, "unmerged": unmerged}, 5)
    return {name: reading.figures() for name, reading in read.items()}


PARTS = {
    "rollout": partial(bench, only=["rollout"], repeats=5),
    "scoring": partial(bench, only=["scoring", "one_pass"], repeats=5),
    "step": partial(bench, only=["step"], attention=None, dtype="float32", positions_per_pass=2048, repeats=2),
    "bidirectional": partial(bench, only=["rollout"], attention="bidirectional", repeats=3),
    "scoring_256": partial(bench, only=["one_pass"], prompt_tokens=100, new_tokens=256, repeats=3),
    "scoring_1024": partial(bench, only=["one_pass"], prompt_tokens=100, new_tokens=1024, group_size=2, repeats=5),
    "rollout_float32": partial(bench, only=["rollout"], dtype="float32", repeats=3),
    "compiled": partial(bench, only=["compiled"], dtype="float32", repeats=5),
    "merging": merging,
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
