"""Limits and isolation. Programs aim only at files and a loopback server that the test itself made."""

import os
import shutil
import socket
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rl_dlm.errors import RewardError
from rl_dlm.rewards.code.sandbox import landlock
from rl_dlm.rewards.grader import Grader

ISOLATED = ["auto", *["bubblewrap"] * bool(shutil.which("bwrap"))]
MODES = [*ISOLATED, "limits_only"]
ROW = {"tests": "assert result == True"}


def code(timeout=5, **options):
    return Grader([{"name": "code", "timeout": timeout, "options": options}])


def run(grader, *programs):
    return grader.grade([ROW] * len(programs), [f"import os, time\nresult = True\n{each}" for each in programs])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("limit", "program", "under", "over"),
    [
        ({"memory_mb": 128}, "data = bytearray({} << 20)", 32, 160),
        ({"output_mb": 1}, "print('x' * ({} << 10))", 900, 1100),
        (
            {"output_mb": 1},
            "os.write(2, b'x' * ({0} << 9)); os.write(2, b'x' * ({0} << 9)); os.write(2, b'x')",
            900,
            1100,
        ),
        ({"output_mb": 1}, "import pathlib; pathlib.Path('file').write_text('x' * ({} << 10))", 900, 1100),
        ({"processes": 30}, "for _ in range({}):\n    if os.fork() == 0:\n        time.sleep(60)", 2, 100),
    ],
    ids=["memory", "stdout", "stderr", "file", "processes"],
)
def test_limits(mode, limit, program, under, over):
    with code(sandbox=mode, workers=1, **limit) as grader:
        assert run(grader, program.format(over), program.format(under)).correct == [False, True]


def test_hanging_programs_cost_one_timeout_and_hold_up_no_other():
    def check(mode):
        start = time.time()
        with code(timeout=5, sandbox=mode, workers=1) as grader:
            hangs = [f"time.sleep({60 + number})" for number in range(3)]
            grades = run(grader, *hangs, f"result = time.time() < {start + 5}")
        assert grades.correct == [False, False, False, True], mode
        assert grades.notes[:3] == ["timeout"] * 3, mode
        assert 5 < time.time() - start < 14, mode

    with ThreadPoolExecutor(len(MODES)) as threads:  # the modes wait side by side
        list(threads.map(check, MODES))


@pytest.mark.parametrize("mode", MODES)
def test_a_busy_loop_times_out_and_nothing_that_it_started_lives_on(mode):
    name = uuid.uuid4().hex[:15]
    with code(timeout=0.5, sandbox=mode) as grader, ThreadPoolExecutor(1) as thread:
        grades = thread.submit(run, grader, named_family(name) + "while True: pass")
        assert eventually(lambda: count_named(name) == 2)
        assert grades.result().notes == ["timeout"]
        assert count_named(name) == 0


@pytest.mark.parametrize("mode", ISOLATED)
def test_closing_the_grader_ends_a_running_program_with_all_that_it_started(mode):
    name = uuid.uuid4().hex[:15]
    with ThreadPoolExecutor(1) as thread, code(sandbox=mode) as grader:
        thread.submit(run, grader, named_family(name) + "time.sleep(20)")
        assert eventually(lambda: count_named(name) == 2)
    assert eventually(lambda: count_named(name) == 0)


def named_family(name):
    return f"import ctypes\nctypes.CDLL(None).prctl(15, b'{name}')\nif os.fork() == 0:\n    os.setsid()\n"


def count_named(name):
    processes = psutil.process_iter(["name", "status"])
    return sum(each.info["name"] == name and each.info["status"] != "zombie" for each in processes)


def eventually(holds):
    deadline = time.time() + 10
    while not (held := holds()) and time.time() < deadline:
        time.sleep(0.01)
    return held


@pytest.mark.parametrize("mode", MODES)
def test_a_program_is_not_root_and_sees_no_variables(mode, monkeypatch):
    monkeypatch.setenv("MADE_BY_THE_TEST", "1")
    with code(sandbox=mode) as grader:
        assert run(grader, "result = 'MADE_BY_THE_TEST' not in os.environ and os.getuid() != 0").correct == [True]


@pytest.mark.parametrize("mode", MODES)
def test_the_graders_folders_shadow_no_standard_module(mode):
    with code(sandbox=mode) as grader:
        program = "import code, math\nresult = math.isqrt(9) == 3 and code.compile_command('if x:') is None"
        assert run(grader, program).correct == [True]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("os.mkdir('left')", "result = os.listdir() == []"),
        ("os.nice(3)", f"result = os.nice(0) == {os.nice(0)}"),
        (
            "import contextlib, resource\nwith contextlib.suppress(PermissionError):\n"
            "    resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (20, 20))",
            "[os.pipe() for _ in range(20)]",
        ),
    ],
)
def test_a_program_leaves_nothing_for_the_next(mode, first, second):
    with code(sandbox=mode, workers=1) as grader:
        assert run(grader, first).correct == [True]
        assert run(grader, second).correct == [True]


@pytest.mark.parametrize("mode", ISOLATED)
def test_only_the_scratch_folder_is_within_reach(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tmp_path.chmod(0o777)
    (tmp_path / "private").write_text("text")
    attempts = {
        "open('note', 'w').write('x')": True,
        "import multiprocessing\nmultiprocessing.Lock()": True,
        f"open('{tmp_path}/private')": False,
        "open(os.path.expanduser('~/private'))": False,
        f"open('{tmp_path}/new', 'w')": False,
        "for n in range(7): open(f'file{n}', 'wb').write(bytes(1 << 19))": True,
        "for n in range(9): open(f'file{n}', 'wb').write(bytes(1 << 19))": False,
        "import tempfile\nfiles = [tempfile.TemporaryFile() for _ in range(9)]\n"
        "for file in files: file.write(bytes(1 << 19))\ntime.sleep(2)": False,
    }
    with code(sandbox=mode, output_mb=1) as grader:
        assert run(grader, *attempts).correct == list(attempts.values())
    assert not (tmp_path / "new").exists()


def test_whatever_a_program_leaves_is_removed_and_no_link_is_followed(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    (kept := tmp_path / "kept").mkdir(0o755)
    (kept / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    program = f"os.symlink('{kept}', 'link')\nos.mkdir('locked', 0)\nfor _ in range(1100): os.mkdir('a'); os.chdir('a')"
    with code() as grader:
        assert run(grader, "open('note', 'w')").correct == [True]
        run(grader, program)
    assert list(folder.iterdir()) == []
    assert (kept / "file").exists() and kept.stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize("mode", MODES)
def test_only_limits_only_reaches_the_network(mode):
    with socket.create_server(("127.0.0.1", 0)) as server, code(sandbox=mode) as grader:
        program = f"import socket\nsocket.create_connection({server.getsockname()}, 1)"
        assert run(grader, program).correct == [mode == "limits_only"]


@pytest.fixture
def without_landlock(monkeypatch):
    def abi():
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(landlock, "abi", abi)


@pytest.mark.parametrize("script", [None, "#!/bin/sh\necho 'bwrap: no permission' >&2; exit 1"])
def test_without_a_sandbox_nothing_runs_unless_the_user_opts_in(without_landlock, tmp_path, monkeypatch, script):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "bwrap").write_text(script)
        (tmp_path / "bwrap").chmod(0o755)
    for call in (lambda: code().check([ROW]), lambda: run(code(), "")):
        with pytest.raises(RewardError, match=f"Linux 5.13.*{'no permission' if script else 'PATH'}.*limits_only"):
            call()
    with code(sandbox="limits_only") as grader:
        assert run(grader, "").correct == [True]


@pytest.mark.skipif("bubblewrap" not in MODES, reason="needs bubblewrap")
def test_without_landlock_the_default_is_bubblewrap(without_landlock):
    with code() as grader:
        assert run(grader, "result = os.getppid() == 1").correct == [True]


def test_a_sandbox_that_is_named_is_never_replaced_by_another(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RewardError, match=r"not on the PATH.*Remove the option"):
        code(sandbox="bubblewrap").check([ROW])
