import os

import pytest
import torch
import torch.distributed as dist
import transformers.training_args
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from rl_dlm import DiffusionGRPOConfig
from rl_dlm.distributed.process_group import joining, local_device
from rl_dlm.errors import UserError
from rl_dlm.recipe.config import Recipe
from rl_dlm.training.backends.arguments import check_arguments, training_arguments


def recipe(sampling=(), **training):
    return Recipe(model="any", data={"task": "sudoku"}, sampling=dict(sampling), training=training)


@pytest.fixture
def gpus(monkeypatch):
    """Answers torch's questions about four GPUs, and lists the devices that were made current."""
    current = []
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr("accelerate.state.check_cuda_p2p_ib_support", lambda: True)
    monkeypatch.setattr(transformers.training_args, "is_torch_tf32_available", lambda: False)
    yield current
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_lone_process_takes_the_gpu_that_it_names(gpus):
    named = torch.device("cuda:2")
    args = training_arguments(recipe(extra={"optim": "adamw_torch"}), named, torch.bfloat16, False)
    assert local_device(named) == gpus[-1] == args.device == Accelerator().device == named


def test_a_group_of_one_tells_deepspeed_and_ddp_its_gpu(gpus, monkeypatch):
    os.environ.update(WORLD_SIZE="1", RANK="0", LOCAL_RANK="0")
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    with joining(torch.device("cuda:2"), False, None, 10):
        assert (os.environ["LOCAL_RANK"], gpus) == ("2", [torch.device("cuda:2")])


def test_among_several_processes_each_takes_its_own_gpu(gpus):
    os.environ.update(WORLD_SIZE="8", RANK="7", LOCAL_RANK="3")
    assert local_device(torch.device("cuda:1")) == torch.device("cuda:3")
    assert local_device(torch.device("cpu")) == torch.device("cpu")


@pytest.mark.parametrize("deepspeed", [None, "zero3"])
def test_the_checks_join_no_group(monkeypatch, deepspeed):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: pytest.fail("joined a group"))
    assert check_arguments(recipe(deepspeed=deepspeed, max_steps=7), True).eval_steps == 7
    with pytest.raises(UserError, match="adamm"):
        check_arguments(recipe(deepspeed=deepspeed, extra={"optim": "adamm"}), False)


@pytest.mark.parametrize(
    ("key", "message"),
    [("ddp_timeot", "Did you mean 'ddp_timeout'"), ("bf16", "no effect"), ("seed", "Set training.seed")],
)
def test_an_extra_key_that_would_do_nothing_is_refused(key, message):
    with pytest.raises(UserError, match=message):
        DiffusionGRPOConfig(extra={key: 1})


def test_the_timeout_outlasts_the_retries_on_vllm(caplog):
    sampling = {"engine": "vllm", "vllm": {"timeout": 1000, "retries": 2, "pause": 10}}
    assert check_arguments(recipe(), False).ddp_timeout == 1800
    assert check_arguments(recipe(sampling=sampling), False).ddp_timeout == 1800 + 3 * 2000 + 10 + 20
    assert not caplog.text
    assert check_arguments(recipe(sampling=sampling, extra={"ddp_timeout": 99}), False).ddp_timeout == 99
    assert "may retry vLLM for 6030 s" in caplog.text


@pytest.mark.parametrize("name", ["activation", "gradient"])
def test_both_names_of_the_checkpointing_options_arrive(name):
    extra = {f"{name}_checkpointing_kwargs": {"every_n_layers": 2}}
    args = check_arguments(recipe(activation_checkpointing=True, extra=extra), False)
    assert (args.activation_checkpointing, args.activation_checkpointing_kwargs) == (True, {"every_n_layers": 2})
