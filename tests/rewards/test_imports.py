import subprocess
import sys

IMPORT_ALL = """
import importlib, pkgutil, sys
import rl_dlm.rewards
for module in pkgutil.walk_packages(rl_dlm.rewards.__path__, "rl_dlm.rewards."):
    if not module.name.endswith(".worker") and ".symbolic." not in module.name:  # only a worker process loads these
        importlib.import_module(module.name)
print(*sys.modules)
"""


def test_the_rewards_import_no_torch_and_no_layer_above_them():
    result = subprocess.run([sys.executable, "-c", IMPORT_ALL], capture_output=True, text=True, check=True)
    modules = set(result.stdout.split())
    assert "rl_dlm.rewards.code.sandbox.judge" in modules
    assert not modules & {"torch", "sympy"}
    assert {name.split(".")[1] for name in modules if name.startswith("rl_dlm.")} == {
        "background",
        "errors",
        "rewards",
        "secrets",
        "section",
        "user_functions",
    }
