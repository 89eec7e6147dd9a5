"""Starts one machine's workers, and makes sure that they end together."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

LAUNCH_FOLDER = "RL_DLM_LAUNCH_FOLDER"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def is_worker() -> bool:
    return LAUNCH_FOLDER in os.environ


def follow_launcher() -> None:
    """Ends this worker's process group when the launcher is gone, however it died: that closes our standard input."""
    pipe = os.dup(0)

    def wait() -> None:
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


def report_failure(message: str) -> None:
    """Leaves the cause for the launcher. The first one counts: peers then only fail to reach that worker."""
    with Path(os.environ[LAUNCH_FOLDER], "failures").open("a", encoding="utf-8") as failures:
        failures.write(f"{message.rstrip()}\0")


def _kill(worker: subprocess.Popen[bytes]) -> None:
    if worker.poll() is None:
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()


def _cause(workers: Sequence[subprocess.Popen[bytes]], failures: Path) -> str:
    for rank, worker in enumerate(workers):
        if worker.returncode is not None and worker.returncode < 0:
            return (
                f"Process {rank} was killed by {signal.Signals(-worker.returncode).name}. If the system did that for "
                "lack of memory, lower sampling.batch_size and training.positions_per_pass."
            )
    if failures.exists():
        return failures.read_text(encoding="utf-8").partition("\0")[0]
    return f"The processes ended with the codes {[worker.returncode for worker in workers]}."


def launch(arguments: Sequence[str], processes: int) -> int:
    """Runs `rl-dlm ARGUMENTS` in each worker, and returns the exit code."""
    threads = max(1, (os.cpu_count() or 1) // processes)
    with tempfile.TemporaryDirectory(prefix="rl-dlm-") as folder:
        shared = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo", **os.environ, LAUNCH_FOLDER: folder}
        shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1"}
        workers = [
            # In sessions of their own, the workers hear Ctrl-C once, from here.
            subprocess.Popen(
                [sys.executable, "-P", "-m", "rl_dlm", *arguments],
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            for rank in range(processes)
        ]
        heard: list[int] = []

        def pass_on(number: int, _: object) -> None:
            heard.append(number)
            for worker in workers:
                worker.send_signal(number)

        for number in STOP_SIGNALS:
            signal.signal(number, pass_on)
        try:
            while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
                time.sleep(0.05)
            if any(codes):
                failures = Path(folder, "failures")
                print("Stopped." if heard and not failures.exists() else _cause(workers, failures), file=sys.stderr)
        finally:
            for worker in workers:
                _kill(worker)
    return 0 if not any(codes) else 128 + heard[0] if heard else 1
