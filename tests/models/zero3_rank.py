"""One rank of test_zero3.py: loads each case sharded, and records what it computes."""

import json
import sys
from pathlib import Path

import deepspeed
import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from transformers.integrations import HfDeepSpeedConfig

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.checkpoints.save import load_weights, save_model
from rl_dlm.models.config import LoraSettings
from rl_dlm.models.lora import add_lora, lora_config

CONFIG = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}, "train_batch_size": 2}


def run(case, ids, rank):
    model = load_model(case["name"], device="cpu", **case.get("options", {}))
    # Embeddings that an adapter resizes stay whole until the engine shards them.
    sharded = list((model.backbone.model.layers if case.get("resizes") else model).parameters())
    share = sum(each.ds_tensor.numel() for each in sharded) / sum(each.ds_numel for each in sharded)
    if case.get("lora"):
        add_lora(model, lora_config(model, LoraSettings(r=4, alpha=8)))
    engine = deepspeed.initialize(model=model, config=CONFIG)[0]
    if "resume" in case:
        load_weights(model, case["resume"])
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        if rank == 0 and "save" in case:
            save_model(model, case["save"])
    with torch.no_grad():
        return {"logits": engine(ids), "share": share}


def main(folder):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Skips a C++ build.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    # peft gathers these on CUDA alone. They are initial values, which loading overwrites.
    TrainableTokensLayer._collect_token_weights = lambda _, weight, rows, width: torch.zeros(len(rows), width)
    rank = torch.distributed.get_rank()
    _sharded_while_referenced = HfDeepSpeedConfig(CONFIG)
    results = {}
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        try:
            results[name] = run(case, torch.load(folder / "ids.pt"), rank)
        except UserError as error:
            results[name] = {"error": str(error)}
    torch.save(results, folder / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
