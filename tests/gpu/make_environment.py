"""Makes a virtual environment that sees this checkout, and the packages of the Python that runs this script.

    python tests/gpu/make_environment.py FOLDER

It installs only what the GPU checks need and that Python lacks. So it keeps that torch, and may need no network.
"""

import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distributions, version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
UNUSED = {"datasets", "math-verify", "matplotlib", "openpyxl", "pyarrow", "trl"}


def missing_requirements():
    wanted = [
        *tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"],
        "pytest-xdist",
    ]
    present = {(each.name or "").lower().replace("_", "-") for each in distributions()}
    return [each for each in wanted if re.match(r"[\w-]+", each)[0] not in present | UNUSED]


def main(folder):
    venv.create(folder, clear=True, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (site / "inherited.pth").write_text("\n".join(sys.path[1:]))
    # Linked into the installed layout, since building the package would fetch setuptools.
    package = site / "rl_dlm"
    package.mkdir()
    for path in (*(ROOT / "rl_dlm").iterdir(), ROOT / "rewards", ROOT / "recipes"):
        (package / path.name).symlink_to(path)
    if missing := missing_requirements():
        print(f"Adding to {folder}: {' '.join(missing)}", flush=True)
        pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--retries=1"]
        if subprocess.run([*pip, f"torch=={version('torch')}", *missing], check=False).returncode:
            sys.exit("With no network, put these wheels and their dependencies in a folder, and set PIP_FIND_LINKS.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
