"""Chooses the sandbox, and starts the worker that runs programs in it."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import uuid
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from rl_dlm.errors import RewardError

from ...config import CodeOptions
from ...workers import Worker
from . import landlock
from .syscalls import MACHINES

_SCRATCH_FILES = 4  # the scratch folder holds this many files of the largest size
# Not all of /usr, since a container often has its project in /usr/src.
_SYSTEM = (
    *(f"{prefix}/{name}" for prefix in ("", "/usr") for name in ("bin", "lib", "lib64")),
    *("/usr/local/lib", "/usr/share/zoneinfo", "/etc/ld.so.cache", "/etc/alternatives"),
)
# This folder is loaded under another name, so that the worker imports nothing else of the package.
_BOOT = """import json, sys, types
settings = json.loads(sys.argv[1])
sys.modules["_grader"] = types.ModuleType("_grader")
sys.modules["_grader"].__path__ = [settings["source"]]
from _grader.worker import main
main(settings)"""


def kill_seconds(timeout: float) -> float:
    """Returns how long to wait for a job, in case its program has stopped the worker that enforces the timeout."""
    return 5 * timeout + 5


def start_worker(options: CodeOptions, timeout: float) -> Worker:
    """Starts a worker in the first sandbox that works here. Raises RewardError if none does."""
    if sys.platform != "linux":
        raise RewardError("The code reward needs Linux.")
    settings = options.model_dump() | {"timeout": timeout, "packages": packages()}
    settings |= {"source": str(Path(__file__).parent), "scratch_bytes": _SCRATCH_FILES * options.output_mb << 20}
    if options.sandbox == "limits_only":
        return _start_on_host(settings)
    starters, reasons = {"landlock": _start_with_landlock, "bubblewrap": _start_with_bubblewrap}, []
    for sandbox in starters if options.sandbox == "auto" else [options.sandbox]:
        try:
            worker = starters[sandbox](settings | {"sandbox": sandbox})
            worker.wait_until_ready()
            return worker
        except (RewardError, OSError) as error:
            reasons.append(f"{sandbox}: {str(error).rstrip('.')}.")
    if options.sandbox != "auto":
        reasons.append("Remove the option `sandbox` to take whichever works.")
    raise RewardError(
        f"The code reward has no sandbox here. {' '.join(reasons)} docs/code.md says what each needs. If programs may "
        "reach your files and network, give the reward `options: {sandbox: limits_only}` "
        "(for `score`, `--option sandbox=limits_only`)."
    )


def packages() -> list[str]:
    """Returns the folders of installed packages from which programs and tests may import."""
    return [folder for folder in site.getsitepackages() if Path(folder).is_dir()]


def _readable() -> list[str]:
    """Returns the system's libraries and the Python installation, without the folder that holds an environment."""
    executable = Path(sys.executable).resolve()
    python = [executable, executable.parent.parent / "pyvenv.cfg", Path(sys.base_prefix).resolve() / "lib"]
    paths = dict.fromkeys(map(str, [*_SYSTEM, *python, sysconfig.get_path("stdlib"), *packages()]))
    return [path for path in paths if Path(path).exists()]


def _python_command(settings: dict[str, Any]) -> list[str]:
    return [os.path.realpath(sys.executable), "-S", "-P", "-B", "-X", "utf8", "-c", _BOOT, json.dumps(settings)]


def _environment(scratch: str) -> dict[str, str]:
    single_threaded = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    fixed = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1"}
    return {"HOME": scratch, "TMPDIR": scratch, **fixed, **single_threaded}


def _start_with_landlock(settings: dict[str, Any]) -> Worker:
    if os.uname().machine not in MACHINES or sys.maxsize < 2**32:
        raise RewardError(f"it needs a 64-bit Python on {' or '.join(MACHINES)}")
    try:
        version = landlock.abi()
    except OSError as error:
        raise RewardError(f"it needs Linux 5.13 or later with Landlock enabled ({error.strerror})") from None
    return _start_on_host(settings | {"landlock_abi": version, "readable": [*_readable(), settings["source"]]})


def _start_on_host(settings: dict[str, Any]) -> Worker:
    folder = Path(tempfile.mkdtemp(prefix="rl-dlm-")).resolve()
    if os.geteuid() == 0:
        folder.chmod(0o1733)  # the worker makes its folders once it has become another user
    scratch = [str(folder / "scratch"), str(folder / "shm")]
    command = _python_command(settings | {"scratch": scratch})
    return Worker(command, cleanup=partial(_remove, folder), env=_environment(scratch[0]))


def _remove(root: Path) -> None:
    """Removes a program's files, whatever their modes and depth. `shutil.rmtree` fails on either."""
    folders = [root]
    with suppress(OSError):
        for folder in folders:
            for path in list(folder.iterdir()):
                if path.is_symlink() or not path.is_dir():
                    path.unlink()
                    continue
                with suppress(PermissionError):
                    path.chmod(0o700)
                folders.append(path.rename(root / uuid.uuid4().hex))
        for folder in reversed(folders):
            folder.rmdir()


def _start_with_bubblewrap(settings: dict[str, Any]) -> Worker:
    if (program := shutil.which("bwrap")) is None:
        raise RewardError("`bwrap` is not on the PATH")
    command = [program, "--as-pid-1", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]
    if os.geteuid() == 0:
        # In a user namespace root would only be renamed, and stay exempt from the process limit.
        command += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        command += ["--unshare-user", *(["--disable-userns"] if "--disable-userns" in _usage(program) else [])]
    command += ["--proc", "/proc", "--dev", "/dev"]
    size = ["--size", str(settings["scratch_bytes"])] if "--size" in _usage(program) else []
    scratch, readable = ["/scratch", "/dev/shm"], _readable()
    for folder in scratch:
        command += ["--perms", "0777", *size, "--tmpfs", folder]
    for path in readable:
        # Bubblewrap would make the folders above a mount private to root.
        parents = [argument for parent in reversed(Path(path).parents[:-1]) for argument in ("--dir", str(parent))]
        if not any(Path(path).parent.is_relative_to(other) for other in readable):
            command += [*parents, "--ro-bind", path, path]
    command += ["--ro-bind", settings["source"], "/grader", "--remount-ro", "/dev", "--remount-ro", "/"]
    command += _python_command(settings | {"source": "/grader", "scratch": scratch})
    return Worker(command, env=_environment(scratch[0]))


@cache
def _usage(program: str) -> str:
    """Returns bubblewrap's help text, which lists the flags that this version has."""
    return subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
