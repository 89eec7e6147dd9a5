"""The dry run's disk, passes and verdict, against real runs."""

import time
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from oracles import VOCAB, make_model
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.rollout.block_sampler import BlockSampler
from rl_dlm.training.dry_run import duration, host
from rl_dlm.training.dry_run.gpus import GPUS, find_gpu
from rl_dlm.training.dry_run.report import dry_run_report
from runs import train


def report_of(workshop, folder, *overrides, **options):
    recipe = load_recipe(workshop / "recipe.yaml", [f"training.output_dir={folder}", *overrides])
    return dry_run_report(resolve(recipe, "train"), "train", **options)


def gigabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e9


@pytest.mark.parametrize("lora", ["lora.r=64", "lora=null"])
def test_the_disk_is_a_real_runs(workshop, tmp_path, lora):
    """The model is wide enough for its tensors to outweigh the other files."""
    small, sizes = make_model(), {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    wide = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCAB, num_attention_heads=4, **sizes))
    save_model(DiffusionLM(wide, small.tokenizer, small.spec), tmp_path / "model")
    settings = [f"model.name={tmp_path}/model", lora, "training.max_steps=3", "training.save_total_limit=2"]
    disk = report_of(workshop, tmp_path / "run", *settings)["disk_gb"]
    run = train(workshop, tmp_path / "run", *settings)
    checkpoint, final = gigabytes(run / "checkpoint-2"), gigabytes(run / "final")
    assert disk == pytest.approx({"checkpoint": checkpoint, "final": final, "run": 3 * checkpoint}, rel=0.05)
    assert gigabytes(run) < disk["run"]


def test_the_hosts_seconds_are_those_of_the_passes_that_the_run_makes(workshop, tmp_path, monkeypatch):
    monkeypatch.setattr(duration, "host_seconds", lambda _: host.HostSeconds(1.0, 2.0))
    passes, denoise = [], BlockSampler._denoise
    (tmp_path / "rows.csv").write_text("prompt\n" + "3141\n" * 4)
    settings = [f"data={{train: {tmp_path}/rows.csv}}", "sampling.stop_at_eos=false", "sampling.batch_size=6"]
    settings += ["training.prompts_per_step=4"]
    one, two, four = (report_of(workshop, tmp_path / "run", *settings, processes=count) for count in (1, 2, 4))
    monkeypatch.setattr(BlockSampler, "_denoise", lambda *given: passes.append(1) or denoise(*given))
    train(workshop, tmp_path / "run", *settings)
    seconds, operations = one["seconds"], one["operations"]
    assert 4 * seconds["rollout"]["host"] == pytest.approx(len(passes) * operations["rollout"], rel=1e-4)
    assert seconds["update"]["host"] == pytest.approx(2 * operations["update"], rel=1e-4)
    assert one["hours"] * 3600 == pytest.approx(4 * (seconds["rollout"]["host"] + seconds["update"]["host"]))
    # Once a process's rollouts fit one batch, more processes do not shorten them.
    assert seconds["rollout"]["host"] / 2 == two["seconds"]["rollout"]["host"] == four["seconds"]["rollout"]["host"]


def test_a_slower_host_is_measured_as_slower(monkeypatch):
    def slowly(*given):
        time.sleep(0.02)
        denoise(*given)

    denoise, cpu = BlockSampler._denoise, torch.device("cpu")
    usual = host.host_seconds(cpu)
    monkeypatch.setattr(BlockSampler, "_denoise", slowly)
    assert host.host_seconds.__wrapped__(cpu).sampling > 1.5 * usual.sampling > 0


def test_operations_leave_out_views_and_allocations():
    matrix = torch.ones(4, 4)
    with host.Operations() as counted, torch.inference_mode():
        torch.empty(3), matrix.T.reshape(4, 4)[1:].to(torch.float32).chunk(2)
        assert counted.operations == 0
        (matrix @ matrix).add_(1).T.reshape(-1)
    assert counted.operations == 3


def test_a_run_that_does_not_fit_ends_in_an_error_after_its_report(cli, workshop, tmp_path):
    command = ["train", workshop / "recipe.yaml", f"training.output_dir={tmp_path}/run", "--dry-run"]
    (report,) = cli(*command, "--json")
    assert (report["fits"], report["gpu"]["name"]) == (True, "H100")
    peak = report["memory_gb"]["peak"]
    assert "The run fits" in cli(*command, "--gpu", f"{peak / 0.89:.9f}")
    assert "does not fit" in cli(*command, "--gpu", f"{peak / 0.91:.9f}", code=1)
    assert "model.device" in cli(*command[:-1], "--gpu", "H100", code=1)
    assert "fits" not in report_of(workshop, tmp_path / "run", "model.device=cpu")


def test_a_card_is_found_by_its_name_or_is_this_machines(monkeypatch):
    assert find_gpu("rtx 4090").memory_gb == 25.3 and find_gpu("a100") != find_gpu("A100-40GB")
    for name in ("H10", "", "-3", "nan"):
        with pytest.raises(UserError, match="Give its gigabytes, or one of H100"):
            find_gpu(name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name, like in (("NVIDIA A100-SXM4-40GB", GPUS[4]), ("NVIDIA A100 80GB PCIe", GPUS[3]), ("Tesla T4", GPUS[0])):
        own = SimpleNamespace(name=name, total_memory=16e9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda own=own: own)
        assert find_gpu(None) == like._replace(name=name, memory_gb=16)
