import os
from pathlib import Path

import pytest

pytest_plugins = ["workshop"]


@pytest.fixture(scope="session")
def shared():
    """The folder of public benchmarks and reference checkpoints."""
    if "RL_DLM_TEST_DATA" not in os.environ:
        pytest.skip("RL_DLM_TEST_DATA is not set")
    return Path(os.environ["RL_DLM_TEST_DATA"])
