import gc
import os
from pathlib import Path

import pytest

pytest_plugins = ["workshop"]
gc.set_threshold(50_000)  # as the command does


def pytest_collection_finish():
    """Keeps the imported modules' objects out of every later collection, each of which would take a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The folder of public benchmarks and reference checkpoints."""
    if "RL_DLM_TEST_DATA" not in os.environ:
        pytest.skip("RL_DLM_TEST_DATA is not set")
    return Path(os.environ["RL_DLM_TEST_DATA"])


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """Makes the hub unreachable, and its caches empty."""
    for name in ("huggingface_hub.constants", "datasets.config"):
        monkeypatch.setattr(f"{name}.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
