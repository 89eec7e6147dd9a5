"""Hub ids, through a mirror on loopback that serves files by name and lists none."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from layouts import write_checkpoint
from rl_dlm import load_model
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.export import export_model
from rl_dlm.models.checkpoints.save import save_model
from rl_dlm.training.dry_run.weightless import Weightless

COMMIT = "a" * 40


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves each folder of `root` as lab/NAME. A file in `statuses` gets that answer."""
    state = SimpleNamespace(root=tmp_path / "lab", statuses={})

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path.lstrip("/").partition("/resolve/")
            file = tmp_path / repository / rest.partition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(state.statuses.get(file.name, 200 if file.is_file() else 404))
            self.send_header("Content-Length", len(content))
            if file.is_file():
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

    with Server(("127.0.0.1", 0), Handler) as server:
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        huggingface_hub.close_session()
        yield state
        huggingface_hub.close_session()
        server.shutdown()


def test_a_model_loads_with_an_empty_cache_and_then_without_the_hub(mirror, ids, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_dlm.models.checkpoints.save.SHARD_SIZE", 50_000)
    published = write_checkpoint("sdar", tmp_path / "published")
    config = json.loads((published / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling.Model"}}
    (published / "config.json").write_text(json.dumps(config))
    (published / "modeling.py").write_text("from .layers import Layer\nraise SystemExit")
    (published / "layers.py").write_text("from .modeling import Model")
    model = load_model(published, block_size=2)
    save_model(model, mirror.root / "model")

    assert torch.equal(load_model("lab/model").logits(ids), model.logits(ids))
    mirror.statuses["config.json"] = 503
    export_model("lab/model", tmp_path / "exported")
    assert (tmp_path / "exported/layers.py").exists()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(load_model("lab/model").logits(ids), model.logits(ids))


def test_an_adapter_brings_the_base_and_the_adapters_in_its_folder(mirror, stock_folder, adapt, ids, tmp_path):
    stock_folder(name="lab/base")
    save_model(adapt(load_model("lab/base", attention="bidirectional")), tmp_path / "first")
    stacked, alone = load_model(tmp_path / "first"), load_model(tmp_path / "first")
    alone.source = None
    for name, model in (("stacked", stacked), ("alone", alone)):
        save_model(adapt(model, seed=1), tmp_path / name)
        shutil.move(tmp_path / name, mirror.root)
        torch.testing.assert_close(load_model(f"lab/{name}").logits(ids), model.logits(ids), atol=1e-4, rtol=0)


def test_a_file_that_fails_to_download_is_not_taken_for_absent(mirror, stock_folder):
    save_model(load_model(stock_folder()[0], attention="bidirectional"), mirror.root / "model")
    mirror.statuses["diffusion.json"] = 400
    with pytest.raises(UserError, match=r"did not supply it: diffusion\.json"):
        load_model("lab/model")
    with pytest.raises(UserError, match=r"lab/other is not a folder.*404"):
        load_model("lab/other")


def test_offline_a_cache_with_only_the_config_says_how_to_fetch_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    commit, repository = COMMIT, tmp_path / "models--lab--tiny"
    (write_checkpoint("sdar", repository / "snapshots" / commit) / "model.safetensors").unlink()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    assert Weightless(name="lab/tiny").load().backbone.num_parameters() > 0
    with pytest.raises(
        UserError, match=f"(?s)not all its weights.*HF_HUB_OFFLINE.*hf download lab/tiny --revision {commit}"
    ):
        load_model("lab/tiny")
