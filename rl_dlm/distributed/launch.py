"""Starts one machine's workers, and makes sure that they end together.

torchrun would listen on every network interface, and kill a save that outlasts its grace period after a signal.
"""

import logging
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

LAUNCH_FOLDER = "RL_DLM_LAUNCH_FOLDER"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
ADVICE = {
    "SIGKILL": "If the system did that for lack of memory, lower sampling.batch_size and training.positions_per_pass.",
    "SIGABRT": "If NCCL reports a timeout above, and another process was only slow, raise training.extra.ddp_timeout.",
}


def is_worker() -> bool:
    return LAUNCH_FOLDER in os.environ


def is_first_process() -> bool:
    """Tells whether this is rank 0, also before the ranks have met."""
    return os.environ.get("RANK", "0") == "0"


def stay_on_loopback() -> None:
    """Makes the process groups of this process and its children listen on this machine alone."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")


def report_failure(message: str) -> None:
    """Leaves the cause for the launcher. The first one counts: peers then only fail to reach that worker."""
    with Path(os.environ[LAUNCH_FOLDER], "failures").open("a", encoding="utf-8") as failures:
        failures.write(f"{message.rstrip()}\0")


def _end_with_launcher() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os.killpg(0, signal.SIGKILL)


def _run_as_child() -> None:
    os.setsid()  # in a session of its own, a child hears Ctrl-C once, from its parent
    multiprocessing.set_start_method(None, force=True)  # a user's reward gets the platform's default, and not spawn
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    runpy.run_module("rl_dlm")


def _work(rank: int, folder: str) -> None:
    os.environ.update({"RANK": str(rank), "LOCAL_RANK": str(rank), LAUNCH_FOLDER: folder})
    _run_as_child()


def _command(arguments: Sequence[str]) -> None:
    os.dup2(2, 1)  # standard output is for the caller's results
    sys.argv = ["rl-dlm", *arguments]
    _run_as_child()


@contextmanager
def _passing_on_signals() -> Iterator[list[int]]:
    """Sends this process's stop signals to its children, and yields a list of those that it has heard."""
    heard: list[int] = []

    def pass_on(number: int, _: object) -> None:
        heard.append(number)
        for child in multiprocessing.active_children():
            os.kill(child.pid, number)  # type: ignore[arg-type]

    before = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        yield heard
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_command(arguments: Sequence[str]) -> tuple[int, list[int]]:
    """Runs `rl-dlm` in a process that cannot outlive this one. Returns its exit code, and the stop signals heard."""
    process = multiprocessing.get_context("spawn").Process(target=_command, args=(arguments,))
    process.start()
    with _passing_on_signals() as heard:
        while process.is_alive():  # a process that a reward has forked would keep a plain `join` waiting
            process.join(1)
    return process.exitcode or 0, heard


def _kill_groups(pids: Iterable[int]) -> None:
    """Kills workers, and whatever their rewards have started."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


def launch(processes: int) -> int:
    """Runs this process's own command line in each worker, and returns the exit code."""
    from torch.multiprocessing import ProcessExitedException, start_processes

    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # it reports each worker that it ends
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // processes)))
    stay_on_loopback()
    os.environ.update(WORLD_SIZE=str(processes), LOCAL_WORLD_SIZE=str(processes), MASTER_ADDR="127.0.0.1")
    with tempfile.TemporaryDirectory(prefix="rl-dlm-") as folder:
        workers = start_processes(_work, (folder,), processes, join=False)
        try:
            with _passing_on_signals() as heard:
                while not workers.join(timeout=1, grace_period=0):
                    # A process that a reward has forked keeps a dead worker's pipe open, and `join` waits on that.
                    _kill_groups(worker.pid for worker in workers.processes if worker.exitcode)
        except ProcessExitedException as ended:
            _kill_groups(workers.pids())
            failures = Path(folder, "failures")
            cause = failures.read_text(encoding="utf-8").partition("\0")[0] if failures.exists() else None
            if ended.signal_name and not heard:
                advice = ADVICE.get(ended.signal_name, "")
                cause = f"Process {ended.error_index} was killed by {ended.signal_name}. {advice}"
            print(cause or ("Stopped." if heard else f"The run failed: {ended}."), file=sys.stderr)
            return 128 + heard[0] if heard else 1
    return 0
