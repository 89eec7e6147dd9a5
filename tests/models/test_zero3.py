import json
import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close

from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.checkpoints.save import save_model

pytestmark = pytest.mark.processes


def launch(folder):
    """Two ranks that talk over loopback only; torchrun's store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    _store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    environment = os.environ | {
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
    }
    command = [sys.executable, Path(__file__).with_name("zero3_rank.py"), folder]
    ranks = [subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in "01"]


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs the deepspeed extra")
def test_every_family_loads_sharded(published, stock_folder, adapt, ids, tmp_path):
    cases, expected = {}, {}
    for name in ("llada", "llada_moe", "llada2", "dream", "sdar", "a2d_qwen3"):
        reference = published(name)
        folder = str(reference.folder.rename(tmp_path / name))
        plain = {"name": folder, "options": reference.options}
        model = load_model(folder, **reference.options)
        cases[name], expected[name] = plain, model.logits(ids)
        if name in ("llada2", "a2d_qwen3"):  # Between them: split, stacked and tied weights, and a buffer.
            save_model(adapt(model), adapter := f"{folder}-adapter")
            save_model(load_model(adapter), full := f"{folder}-full")
            more = {
                f"{name} merged": {"name": adapter, "save": f"{folder}-saved-full"},
                f"{name} resumed": plain | {"resume": full},
                f"{name} resumed adapter": plain | {"lora": True, "resume": adapter, "save": f"{folder}-saved-adapter"},
            }
            cases |= more
            expected |= dict.fromkeys(more, model.logits(ids))
    for name, options in {"rows": {"trainable_token_indices": [33]}, "ends": {"modules_to_save": ["lm_head"]}}.items():
        base, stock = stock_folder(name=f"{name}-base", tie_word_embeddings=name == "rows")
        stock.resize_token_embeddings(34, mean_resizing=False).weight.data[4:] += 0.1
        stock.name_or_path, settings = str(base), {"attention": "bidirectional"}
        theirs = peft.get_peft_model(stock, peft.LoraConfig(init_lora_weights=False, **options))
        for parameter in theirs.parameters():
            parameter.data += 0.1 * parameter.requires_grad
        theirs.save_pretrained(tmp_path / name, save_embedding_layers=True)
        cases[name] = {"name": str(tmp_path / name), "options": settings, "resizes": True}
        expected[name] = load_model(tmp_path / name, **settings).logits(ids)
    cases["surplus"] = {"name": str(published("llada", n_layers=1).folder)}
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    torch.save(ids, tmp_path / "ids.pt")

    for results in launch(tmp_path):
        assert "unexpected" in results.pop("surplus")["error"]
        assert_close({name: result.get("logits") for name, result in results.items()}, expected, atol=1e-4, rtol=0)
        assert all(result["share"] == pytest.approx(0.5, abs=0.01) for result in results.values())
    for name, case in cases.items():
        if "save" in case:
            assert_close(load_model(case["save"]).logits(ids), expected[name], atol=1e-4, rtol=0)
