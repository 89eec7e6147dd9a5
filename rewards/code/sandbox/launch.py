"""Starts the worker that runs programs: under bubblewrap, or with limits only."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

from rl_dlm.errors import RewardError

from ...config import CodeOptions
from ...workers import Worker

_SCRATCH = ["/scratch", "/dev/shm"]
_SCRATCH_FILES = 4  # each scratch folder holds this many files of the largest size
_SYSTEM = ("/usr", "/bin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
# This folder is loaded under another name, so that the worker imports nothing else of the package.
_BOOT = """import json, sys, types
settings = json.loads(sys.argv[1])
sys.modules["_grader"] = types.ModuleType("_grader")
sys.modules["_grader"].__path__ = [settings["source"]]
from _grader.worker import main
main(settings)"""


def start_worker(options: CodeOptions, timeout: float) -> Worker:
    """Starts a sandbox worker. Raises RewardError if the sandbox does not work here."""
    if sys.platform != "linux":
        raise RewardError("The code reward needs Linux.")
    if options.sandbox == "limits_only":
        return _start_with_limits(options, timeout)
    try:
        command = _bubblewrap_command(options) + _python_command(options, timeout, "/grader", _SCRATCH)
        worker = Worker(command, env=_environment(_SCRATCH[0]))
        worker.wait_until_ready()
    except (RewardError, OSError) as error:
        raise RewardError(
            f"The code reward runs programs under bubblewrap, which does not work here. {error}\n"
            f"{_advice()}\n"
            "Or, if the programs may reach your files and network, give the reward `options: {sandbox: limits_only}` "
            "(for `score`, `--option sandbox=limits_only`)."
        ) from None
    return worker


def _advice() -> str:
    """Says what bubblewrap needs from the system, which depends on who runs it."""
    if shutil.which("bwrap") is None:
        return "Install it: `apt install bubblewrap`."
    unconfined = "--security-opt seccomp=unconfined --security-opt apparmor=unconfined"
    if os.geteuid() == 0:
        needs = "As root it needs the capabilities SYS_ADMIN and NET_ADMIN"
        docker = f"--cap-add SYS_ADMIN --cap-add NET_ADMIN {unconfined}"
    else:
        needs = "It needs unprivileged user namespaces, and a /proc with no masked paths"
        docker = f"{unconfined} --security-opt systempaths=unconfined"
    return (
        f"{needs}. Docker and Kubernetes withhold that by default. For Docker, add `{docker}`, which weakens the "
        "container's own isolation. docs/rewards.md has the settings for Kubernetes."
    )


def _start_with_limits(options: CodeOptions, timeout: float) -> Worker:
    folder = tempfile.TemporaryDirectory(prefix="rl-dlm-", ignore_cleanup_errors=True)
    scratch = Path(folder.name, "scratch")
    scratch.mkdir()
    if os.geteuid() == 0:  # the worker becomes another user
        scratch.parent.chmod(0o711)
        scratch.chmod(0o777)
    command = _python_command(options, timeout, str(Path(__file__).parent), [str(scratch)])
    return Worker(command, cleanup=folder.cleanup, env=_environment(str(scratch)), cwd=scratch)


def _python_command(options: CodeOptions, timeout: float, source: str, scratch: list[str]) -> list[str]:
    settings = options.model_dump() | {
        "isolated": options.sandbox == "bubblewrap",
        "packages": _packages(),
        "scratch": scratch,
        "source": source,
        "timeout": timeout,
    }
    return [os.path.realpath(sys.executable), "-S", "-P", "-B", "-X", "utf8", "-c", _BOOT, json.dumps(settings)]


def _environment(scratch: str) -> dict[str, str]:
    single_threaded = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    fixed = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1"}
    return {"HOME": scratch, "TMPDIR": scratch, **fixed, **single_threaded}


def _packages() -> list[str]:
    return [folder for folder in site.getsitepackages() if Path(folder).is_dir()]


def _bubblewrap_command(options: CodeOptions) -> list[str]:
    if (program := shutil.which("bwrap")) is None:
        raise RewardError("`bwrap` is not on the PATH.")
    command = [program, "--as-pid-1", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]
    if os.geteuid() == 0:
        # In a user namespace root would only be renamed, and stay exempt from the process limit.
        command += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        command += ["--unshare-user", *(["--disable-userns"] if "--disable-userns" in _usage(program) else [])]
    command += ["--proc", "/proc", "--dev", "/dev"]
    size = ["--size", str(_SCRATCH_FILES * options.output_mb << 20)] if "--size" in _usage(program) else []
    for folder in _SCRATCH:
        command += ["--perms", "0777", *size, "--tmpfs", folder]
    executable = Path(sys.executable).resolve()
    python = [executable, executable.parent.parent / "pyvenv.cfg", Path(sys.base_prefix).resolve() / "lib"]
    for path in dict.fromkeys(map(str, [*_SYSTEM, *python, sysconfig.get_path("stdlib"), *_packages()])):
        # Bubblewrap would make the folders above a mount private to root.
        parents = [argument for parent in reversed(Path(path).parents[:-1]) for argument in ("--dir", str(parent))]
        if Path(path).exists() and not any(Path(path).parent.is_relative_to(system) for system in _SYSTEM):
            command += [*parents, "--ro-bind", path, path]
    command += ["--ro-bind", str(Path(__file__).parent), "/grader"]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", _SCRATCH[0]]


@cache
def _usage(program: str) -> str:
    """Returns bubblewrap's help text, which lists the flags that this version has."""
    return subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
