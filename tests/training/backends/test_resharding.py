"""ZeRO runs that resume on another number of processes."""

import random
import shutil
import tarfile
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from released.store import ROOT, replace_in_text_files
from rl_dlm.distributed import ranks
from rl_dlm.errors import UserError
from rl_dlm.training.backends.resharding import JOINED_WEIGHTS, _Copier, _equal_slices, _joined_slices
from runs import metrics, train, weights
from several_runs import continue_runs

STEADY = "training.extra.adam_epsilon=1e-4"


def joined_then_cut(tensors, processes):
    """Each rank's flat tensor and slices, as under ZeRO-1 and ZeRO-2."""
    gaps = [-len(each) % 4 for each in tensors.values()]
    flat = torch.cat([torch.nn.functional.pad(each, (0, -len(each) % 4)) for each in tensors.values()])
    size, shapes = -(-len(flat) // processes), [{name: tensor.shape for name, tensor in tensors.items()}]
    for rank in range(processes):
        own = flat[rank * size : (rank + 1) * size]
        shard = {JOINED_WEIGHTS: [own], "group_paddings": [size - len(own)], "param_alignment_paddings": [gaps]}
        yield own, _joined_slices(shapes, shard | {"zero_stage": 2}, rank)


def each_cut(tensors, processes):
    """As under ZeRO-3."""
    padded = [torch.nn.functional.pad(each, (0, -len(each) % processes)) for each in tensors.values()]
    slices = _equal_slices([{name: tensor.shape for name, tensor in tensors.items()}], processes)
    for rank in range(processes):
        yield torch.cat([each.view(processes, -1)[rank] for each in padded]), slices


@pytest.mark.parametrize("cut", [joined_then_cut, each_cut])
def test_shards_become_those_of_any_other_number_of_ranks(monkeypatch, cut):
    rng, values = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(100):
        tensors = {str(name): torch.rand(rng.randint(1, 20), generator=values) for name in range(rng.randint(1, 5))}
        (old, old_slices), (new, new_slices) = (zip(*cut(tensors, rng.randint(1, 9)), strict=True) for _ in range(2))
        for rank, expected in enumerate(new):
            monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
            filled = _Copier(old_slices, new_slices).fill(0, len(expected), [[flat] for flat in old])
            assert torch.equal(filled, expected)


@pytest.mark.parametrize("processes", [1, 2])
def test_no_code_in_a_checkpoint_runs(tmp_path, monkeypatch, processes):
    """The engine is a mock around DeepSpeed's own reader. A checkpoint of two processes goes through ours."""
    reader = pytest.importorskip("deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine").TorchCheckpointEngine()
    from rl_dlm.training.backends import zero

    class Code:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "latest").write_text("global_step1")
    (tmp_path / "global_step1").mkdir()
    torch.save({"module": Code()}, file := tmp_path / "global_step1/mp_rank_00_model_states.pt")
    backend = object.__new__(zero.DeepSpeedBackend)
    backend.policy, backend.args = MagicMock(), MagicMock()
    backend.wrapped = MagicMock(config={"zero_optimization": {}}, load_checkpoint=lambda *_, **__: reader.load(file))
    monkeypatch.setattr(zero, "load_weights", MagicMock())
    with pytest.raises(UserError, match="hold code, which is never run"):
        backend.load(tmp_path, processes)
    assert not (tmp_path / "ran").exists()
    reader.load(file)
    assert (tmp_path / "ran").exists()


@pytest.mark.processes
def test_zero_runs_move_from_one_process_to_two_and_back(workshop, tmp_path):
    """Both moves fall between two updates on one batch. The release's checkpoint of two processes moves too."""
    (tmp_path / "zero3.json").write_text('{"zero_optimization": {"stage": 3, "sub_group_size": 300}}')
    (tmp_path / "zero2.json").write_text('{"zero_optimization": {"stage": 2, "round_robin_gradients": true}}')
    stages = {
        "zero1": ["lora=null", "training.deepspeed=zero1", "training.offload_optimizer=true"],
        "zero2": [f"training.deepspeed={tmp_path}/zero2.json"],
        "zero3": [f"training.deepspeed={tmp_path}/zero3.json"],
    }
    common = [STEADY, "training.warmup_steps=3", "training.weight_decay=0.1", "data.eval=null"]

    def up_to(step):
        places = {name: [f"training.output_dir={tmp_path / name}", f"training.max_steps={step}"] for name in stages}
        return [(workshop / "recipe.yaml", *common, *stages[name], *places[name]) for name in stages]

    with tarfile.open(Path(__file__).parents[2] / "released/ae7e6fa.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    replace_in_text_files(tmp_path / "released", ROOT, str(tmp_path / "released"))
    released = tmp_path / "released/two-zero2"
    moved = shutil.copytree(released, tmp_path / "moved", ignore=shutil.ignore_patterns("final"))

    continue_runs(1, up_to(1))
    continue_runs(2, up_to(3))
    continue_runs(1, [(moved / "recipe.yaml", f"training.output_dir={moved}"), *up_to(5)])

    torch.testing.assert_close(weights(moved / "final"), weights(released / "final"), atol=2e-5, rtol=0)
    for name, lora in [("zero1", ["lora=null"]), ("zero2", []), ("zero3", [])]:
        plain = train(workshop, tmp_path / f"plain-{name}", *common, *lora, "training.max_steps=5")
        torch.testing.assert_close(weights(tmp_path / name / "final"), weights(plain / "final"), atol=2e-5, rtol=0)
        assert metrics(tmp_path / name) == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in metrics(plain)]
