import huggingface_hub
import pytest

from layouts import write_checkpoint
from rl_dlm import load_model
from rl_dlm.errors import UserError
from rl_dlm.training.dry_run.weightless import Weightless


def test_offline_a_cache_with_only_the_config_says_how_to_fetch_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    commit, repository = "a" * 40, tmp_path / "models--lab--tiny"
    (write_checkpoint("sdar", repository / "snapshots" / commit) / "model.safetensors").unlink()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    assert Weightless(name="lab/tiny").load().backbone.num_parameters() > 0
    with pytest.raises(
        UserError, match=f"(?s)not all its weights.*HF_HUB_OFFLINE.*hf download lab/tiny --revision {commit}"
    ):
        load_model("lab/tiny")
