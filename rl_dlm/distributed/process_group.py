"""Gives a process its device, and joins it to the group that a launcher describes."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment

from rl_dlm.distributed.launch import LAUNCH_FOLDER, stay_on_loopback


def _is_alone() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) == 1


def local_device(named: torch.device) -> torch.device:
    """Returns the device that this process trains on. Among several, each takes the GPU of its local rank."""
    if named.type != "cuda" or _is_alone():
        return named
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def joining(device: torch.device, with_deepspeed: bool, backend: str | None, seconds: float) -> Iterator[None]:
    """Joins the group, if there is one. Make `TrainingArguments` inside, so that accelerate takes this device.

    `seconds` is how long a rank waits for the others.
    """
    if device.type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if "WORLD_SIZE" in os.environ or with_deepspeed:  # DeepSpeed wants a group even for a lone process
        backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        _join(device, backend, timedelta(seconds=seconds))
        if with_deepspeed:
            _join_deepspeed(backend)
    if device.type != "cuda":
        yield
        return
    with patch_environment(accelerate_torch_device=str(device)):
        yield
    torch.cuda.set_device(device)  # transformers makes cuda:0 the current device of a lone process


def join_to_evaluate(device: torch.device) -> None:
    """Joins a launcher's group, if there is one. Only results cross it, so ranks may wait long for each other."""
    if not _is_alone():
        _join(device, "gloo", timedelta(days=7))


def _join(device: torch.device, backend: str, timeout: timedelta) -> None:
    launched = "WORLD_SIZE" in os.environ
    if not launched:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        stay_on_loopback()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed and DDP take it for the GPU's index
    if dist.is_initialized():
        return
    if device.type == "cpu":
        # accelerate calls each rank's device "cpu:0", to which torch.load cannot map a checkpoint.
        torch.serialization.register_package(15, lambda _: None, lambda storage, at: storage if at == "cpu:0" else None)
    # Our own launcher's ranks meet through a file, so nothing listens on the network.
    method = f"file://{folder}/store" if (folder := os.environ.get(LAUNCH_FOLDER)) else "env://"
    dist.init_process_group(
        backend,
        method if launched else None,
        timeout,
        store=None if launched else dist.HashStore(),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        device_id=device if "nccl" in backend else None,  # otherwise NCCL guesses it from the rank, and warns
    )


def _join_deepspeed(backend: str) -> None:
    import deepspeed

    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # DeepSpeed's own calls
    # Otherwise a CPU run first compiles a shared-memory transport, silently and for a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
