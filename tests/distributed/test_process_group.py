"""What torch is asked for on a GPU. No group is made."""

import os
from unittest.mock import MagicMock, patch

import pytest
import torch

from rl_dlm.distributed import launch, process_group


@pytest.fixture(autouse=True)
def _own_environment():
    with patch.dict(os.environ):
        for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "WORLD_SIZE"):
            os.environ.pop(name, None)
        yield


def test_the_workers_of_one_machine_keep_nccl_on_loopback():
    with patch("torch.multiprocessing.start_processes", return_value=MagicMock()):
        assert launch.launch(2) == 0
    assert (os.environ["NCCL_SOCKET_IFNAME"], os.environ["GLOO_SOCKET_IFNAME"]) == ("lo", "lo")


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_nccl_is_told_the_gpu_and_another_launcher_keeps_its_network(backend):
    os.environ.update(WORLD_SIZE="4", RANK="3")
    gpu = torch.device("cuda", 1)
    with (
        patch("torch.cuda.set_device"),
        patch("torch.distributed.init_process_group") as join,
        process_group.joining(gpu, False, backend, 60),
    ):
        assert join.call_args.kwargs["device_id"] == (gpu if backend == "nccl" else None)
    assert "NCCL_SOCKET_IFNAME" not in os.environ
