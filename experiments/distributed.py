"""Checks that are too slow, or need too many rights, for the tests: two hosts, memory by ZeRO stage, and a long run.

`hosts` needs root and iproute2: it makes two network namespaces, joined by a veth pair and to nothing else.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from experiments._harness import Row
from rl_dlm import DiffusionGRPOConfig, DiffusionGRPOTrainer
from rl_dlm.distributed import ranks
from rl_dlm.training.dry_run.memory import state_bytes

COMMAND = [sys.executable, "-m", "rl_dlm"]
TINY_SFT = ["sft", "sudoku-tiny-sft", "--overwrite", "training.max_steps=10", "training.eval_steps=null"]
SMOLLM2 = {
    "name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "attention": "block_causal",
    "block_size": 4,
    "mask_token": 16,
}
LLADA_PARAMETERS, LLADA_ADAPTER = 8_015_581_184, 335_544_320  # LoRA of rank 128


def call(*command: Any) -> None:
    subprocess.run(list(map(str, command)), check=True)


def on_two_hosts(arguments: list[Any], launcher: str = "torchrun") -> None:
    names = [f"rldlm{os.getpid()}{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            call("ip", "netns", "add", name)
            stack.callback(call, "ip", "netns", "delete", name)
        call("ip", "-n", names[0], "link", "add", "link0", "type", "veth", "peer", "name", "link0", "netns", names[1])
        hosts = []
        for rank, name in enumerate(names):
            call("ip", "-n", name, "address", "add", f"10.99.0.{rank + 1}/24", "dev", "link0")
            for link in ("lo", "link0"):
                call("ip", "-n", name, "link", "set", link, "up")
            options = {
                "torchrun": f"torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr 10.99.0.1",
                "accelerate": "accelerate.commands.launch --multi_gpu --num_machines 2 --num_processes 2 "
                f"--machine_rank {rank} --main_process_ip 10.99.0.1 --main_process_port 29500 --same_network",
            }[launcher]
            command = ["ip", "netns", "exec", name, sys.executable, "-m", *options.split(), "-m", *map(str, arguments)]
            hosts.append(
                subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "link0", "OMP_NUM_THREADS": "1"})
            )
            stack.callback(hosts[-1].terminate)
        if any(codes := [host.wait(timeout=900) for host in hosts]):
            raise SystemExit(f"The hosts ended with {codes}.")


def hosts(folder: Path) -> Row:
    """A ZeRO-2 run on two hosts under each launcher, and how far its adapter is from one process's."""
    from safetensors.torch import load_file

    call(*COMMAND, "sft", "sudoku-tiny-sft", "--overwrite", f"training.output_dir={folder / 'base'}")
    train = ["train", "sudoku-tiny", "--overwrite", f"model.name={folder / 'base/final'}", "training.max_steps=5"]
    train += ["training.warmup_steps=0", "training.extra.adam_epsilon=1e-4", "data.max_eval_rows=50"]
    call(*COMMAND, *train, f"training.output_dir={folder / 'one'}")
    one, result = load_file(folder / "one/final/adapter_model.safetensors"), {}
    for launcher in ("torchrun", "accelerate"):
        on_two_hosts(
            ["rl_dlm", *train, "training.deepspeed=zero2", f"training.output_dir={folder / launcher}"], launcher
        )
        two = load_file(folder / launcher / "final/adapter_model.safetensors")
        result[launcher] = {"largest_difference": max(float((one[name] - two[name]).abs().max()) for name in one)}
    return result


def lengths(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 7) for ids in completion_ids]


class _Sizes(TrainerCallback):
    trainer: Any

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        zero = self.trainer.optimizer.optimizer
        weights = [getattr(parameter, "ds_tensor", parameter) for parameter in self.trainer.model.parameters()]
        states = [t for parameter, own in zero.optimizer.state.items() for t in (parameter, *own.values())]
        self.sizes = {
            name: sum(t.numel() * t.element_size() for t in tensors) / 1e6
            for name, tensors in (("weights_mb", weights), ("optimizer_mb", states))
        }


def sizes_on_this_rank(folder: Path, stage: str, lora: str) -> None:
    settings = {
        "max_steps": 1,
        "prompts_per_step": 2,
        "sampling": {"max_new_tokens": 4},
        "objective": {"group_size": 2},
    }
    loading = {key: value for key, value in SMOLLM2.items() if key != "name"}
    config = DiffusionGRPOConfig(
        folder / "sizes", deepspeed=f"zero{stage}", bf16=True, model_init_kwargs=loading, **settings
    )
    model, watch = SMOLLM2["name"], _Sizes()
    peft_config = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear") if lora == "lora" else None
    watch.trainer = DiffusionGRPOTrainer(
        model, lengths, config, [{"prompt": "One, two"}], callbacks=[watch], peft_config=peft_config
    )
    watch.trainer.train(overwrite=True)
    trained = sum(getattr(p, "ds_numel", p.numel()) for p in watch.trainer.model.parameters() if p.requires_grad)
    total = sum(getattr(p, "ds_numel", p.numel()) for p in watch.trainer.model.parameters())
    formula = {
        f"formula_{name}_mb": size / 1e6
        for name, size in state_bytes(total - trained, trained, 2, int(stage), 2).items()
    }
    measured = ranks.gather(watch.sizes)
    if ranks.rank() == 0:
        (folder / "sizes.json").write_text(json.dumps({"ranks": measured, **formula}))
    torch.distributed.destroy_process_group()


def memory(folder: Path) -> Row:
    """SmolLM2 in bfloat16 on two ranks, then the same formula's gigabytes for LLaDA-8B."""
    result: Row = {}
    for kind, frozen, trained in (("lora", LLADA_PARAMETERS, LLADA_ADAPTER), ("full", 0, LLADA_PARAMETERS)):
        for stage in (1, 2, 3):
            on_two_hosts(["experiments.distributed", "--output", folder, "--rank-of", stage, kind])
            llada = {count: sum(state_bytes(frozen, trained, 2, stage, count).values()) / 1e9 for count in (1, 8, 64)}
            result[f"{kind}, zero{stage}"] = json.loads((folder / "sizes.json").read_text()) | {"llada_gb": llada}
    return result


def long_run(folder: Path) -> Row:
    """Resident megabytes over 2,000 steps, with checkpoints, a KL term and LoRA."""
    resident = {}

    class Watch(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step % 200 == 0:
                resident[state.global_step] = round(psutil.Process().memory_info().rss / 1e6, 1)

    call(*COMMAND, *TINY_SFT, f"training.output_dir={folder / 'start'}")
    settings = {
        "sampling": {"max_new_tokens": 8, "steps_per_block": 1},
        "objective": {"group_size": 2, "kl_weight": 0.1},
    }
    config = DiffusionGRPOConfig(
        output_dir=folder / "long", max_steps=2000, prompts_per_step=2, save_total_limit=1, **settings
    )
    rows = [{"prompt": str(number**3)} for number in range(1000)]
    DiffusionGRPOTrainer(
        folder / "start/final",
        lengths,
        config,
        rows,
        callbacks=[Watch()],
        peft_config=LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"),
    ).train(overwrite=True)
    return resident


def main() -> None:
    parts = {"hosts": hosts, "memory": memory, "long_run": long_run}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--output", type=Path, default=Path("runs/distributed"))
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    folder = given.output.absolute()
    if given.rank_of:
        sizes_on_this_rank(folder, *given.rank_of)
        return
    folder.mkdir(parents=True, exist_ok=True)
    summary = json.dumps({name: parts[name](folder) for name in given.only}, indent=1)
    (folder / "summary.json").write_text(summary + "\n")
    print(summary)


if __name__ == "__main__":
    main()
