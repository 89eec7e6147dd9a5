"""`rl-dlm bench`."""

from typing import Annotated, Any

import typer

from rl_dlm.analysis.bench.config import BenchConfig
from rl_dlm.cli.common import AsJson, print_json, print_table, quiet_stdout
from rl_dlm.models.config import Dtype
from rl_dlm.models.spec import Attention
from rl_dlm.section import validated


def _cells(row: dict[str, Any]) -> list[str]:
    def both(key: str, style: str) -> str:
        return " / ".join("-" if row[k] is None else format(row[k], style) for k in (key, f"baseline_{key}"))

    return [
        row["attention"],
        row["measurement"] + (f", {row['cache']} cache" if row.get("cache", "exact") != "exact" else ""),
        row["baseline"],
        both("seconds", ".3g"),
        f"{row['speedup']:.2f}x",
        *(f"{both(key, ',')} / {row[f'floor_{key}']:,}" for key in ("positions", "head_positions")),
        both("peak_memory_mb", ",.0f"),
        *([f"{row['operations_per_pass']:,}", f"{row['host_share']:.0%}"] if "host_share" in row else ["-", "-"]),
    ]


def bench(
    model: Annotated[
        str, typer.Option(help="A hub id, a folder, or random weights of a shape: LLaDA-8B, SDAR-8B or SDAR-4B.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    attention: Annotated[Attention | None, typer.Option(help="Default: the model's; both for a causal LM.")] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="rollout, scoring, one_pass or step, which all run by default; or compiled. Can be repeated."
        ),
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="Use float32 on a CPU without bfloat16 instructions.")] = "bfloat16",
    device: Annotated[str | None, typer.Option(help="A torch device. Default: the GPU, if there is one.")] = None,
    layers: Annotated[int | None, typer.Option(help="Fewer layers, for a shape.")] = None,
    prompts: Annotated[int, typer.Option(help="Prompts in a batch.")] = 1,
    group_size: Annotated[int, typer.Option(help="A step has at least 2, since it compares their rewards.")] = 8,
    prompt_tokens: Annotated[int, typer.Option(help="Tokens in each prompt.")] = 128,
    new_tokens: Annotated[int, typer.Option(help="Tokens in each completion.")] = 128,
    block_size: Annotated[int, typer.Option(help="Tokens in a block.")] = 32,
    steps_per_block: Annotated[int, typer.Option(help="Denoising steps for each block.")] = 8,
    lora_rank: Annotated[int, typer.Option(help="0 trains all weights.")] = 16,
    positions_per_pass: Annotated[int, typer.Option(help="As training.positions_per_pass.")] = 8192,
    updates_per_batch: Annotated[int, typer.Option(help="Updates on the rollouts of a step.")] = 2,
    repeats: Annotated[int, typer.Option(help="Turns of ours and the baseline. Figures are medians.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Time rollout, scoring and the whole step, each beside a plain baseline."""
    settings = {key: value for key, value in locals().items() if key != "as_json" and value is not None}
    config = validated(BenchConfig, settings)
    rows = []
    with quiet_stdout():
        from rl_dlm.analysis.bench.measurements import run_bench

        for row in run_bench(config):
            rows.append(row)
            print(f"{row['attention']}, {row['measurement']}: {row['speedup']:.2f}x against {row['baseline']}")
    if as_json:
        return print_json(rows)
    header = [
        "attention",
        "measurement",
        "baseline",
        "seconds",
        "speed-up",
        "body positions",
        "head positions",
        "peak MB",
        "operations a pass",
        "host's share",
    ]
    print_table(header, map(_cells, rows))
    return print(
        "Ours / the baseline's / the floor. {model} on {device}, {dtype}, {threads} threads.".format(**rows[0])
    )
