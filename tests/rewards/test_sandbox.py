"""Limits and isolation. Programs aim only at files and a loopback server that the test itself made."""

import os
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rl_dlm.errors import RewardError
from rl_dlm.rewards.grader import Grader

MODES = ["bubblewrap", "limits_only"]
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
        with code(timeout=3, sandbox=mode, workers=1) as grader:
            hangs = [f"time.sleep({60 + number})" for number in range(3)]
            grades = run(grader, *hangs, f"result = time.time() < {start + 3}")
        assert grades.correct == [False, False, False, True], mode
        assert grades.notes[:3] == ["timeout"] * 3, mode
        assert 3 < time.time() - start < 8, mode

    with ThreadPoolExecutor(len(MODES)) as threads:  # the modes wait side by side
        list(threads.map(check, MODES))


@pytest.mark.parametrize("mode", MODES)
def test_a_busy_loop_times_out_and_nothing_that_it_started_lives_on(mode):
    name = uuid.uuid4().hex[:15]
    program = f"open('/proc/self/comm', 'w').write('{name}')\nif os.fork() == 0:\n    os.setsid()\nwhile True: pass"
    with code(timeout=0.3, sandbox=mode) as grader:
        assert run(grader, program).notes == ["timeout"]
        assert name not in process_names()


def process_names():
    names = []
    for path in Path("/proc").glob("[0-9]*/comm"):
        try:
            names.append(path.read_text().strip())
        except OSError:
            continue
    return names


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
        (
            "import resource; resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (20, 20))",
            "[os.pipe() for _ in range(20)]",
        ),
    ],
)
def test_a_program_leaves_nothing_for_the_next(mode, first, second):
    with code(sandbox=mode, workers=1) as grader:
        assert run(grader, first).correct == [True]
        assert run(grader, second).correct == [True]


def test_only_the_scratch_folder_is_within_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tmp_path.chmod(0o777)
    (tmp_path / "private").write_text("text")
    attempts = {
        "open('note', 'w').write('x')": True,
        "import multiprocessing\nmultiprocessing.Lock()": True,
        f"open('{tmp_path}/private')": False,
        "open(os.path.expanduser('~/private'))": False,
        f"open('{tmp_path}/new', 'w')": False,
        "result = any(os.access(p, os.W_OK) for p in ('/', '/dev', '/usr', '/grader', os.__file__))": False,
        "for n in range(9): open(f'file{n}', 'wb', 0).write(bytes(1 << 19) + b'x')": False,
    }
    with code(output_mb=1) as grader:
        assert run(grader, *attempts).correct == list(attempts.values())
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("mode", "reached"), [("bubblewrap", False), ("limits_only", True)])
def test_only_bubblewrap_cuts_off_the_network(mode, reached):
    with socket.create_server(("127.0.0.1", 0)) as server, code(sandbox=mode) as grader:
        program = f"import socket\nsocket.create_connection({server.getsockname()}, 1)"
        assert run(grader, program).correct == [reached]


@pytest.mark.parametrize("script", [None, "#!/bin/sh\necho 'bwrap: no permission' >&2; exit 1"])
def test_without_bubblewrap_nothing_runs_unless_the_user_opts_in(tmp_path, monkeypatch, script):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "bwrap").write_text(script)
        (tmp_path / "bwrap").chmod(0o755)
    for call in (lambda: code().check([ROW]), lambda: run(code(), "")):
        with pytest.raises(RewardError, match=f"(?s){'no permission' if script else 'PATH'}.*limits_only"):
            call()
    with code(sandbox="limits_only") as grader:
        assert run(grader, "").correct == [True]


@pytest.mark.parametrize(
    ("user", "needed", "useless"), [(0, "SYS_ADMIN", "user namespaces"), (7, "/proc", "SYS_ADMIN")]
)
def test_the_advice_suits_the_user(tmp_path, monkeypatch, user, needed, useless):
    (tmp_path / "bwrap").write_text("#!/bin/sh\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: user)
    with pytest.raises(RewardError, match=f"{needed}.*Docker") as error:
        code().check([ROW])
    assert useless not in str(error.value)
