"""What `rl-dlm serve` hands to vLLM, and the key that guards it. No vLLM runs here."""

import asyncio
import json
import os
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest

from oracles import make_model
from rl_dlm import SamplingConfig, generate
from rl_dlm.cli.serve import serve
from rl_dlm.errors import UserError
from rl_dlm.rollout.vllm.key import HEADER, KEY_VARIABLE, key_for


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs the command up to where it becomes vLLM, and returns vLLM's arguments and environment."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    (tmp_path / "config.json").write_text('{"rl_dlm": {}}')

    def run(port):
        with patch.dict(os.environ), patch("os.execve") as execve:
            serve(tmp_path, port=port, vllm=sys.executable)
        return execve.call_args.args[1:]

    return run


def status_of(guard, path, headers):
    """Sends one request through ASGI middleware, around an application that accepts everything."""
    sent = []

    async def send(message):
        sent.append(message)

    headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    asyncio.run(guard({"type": "http", "path": path, "headers": headers}, None, send))
    return sent[0]["status"]


async def accepting(scope, receive, send):
    await send({"status": 200})


def test_only_the_owner_s_runs_get_past_the_key(start, tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status_of(guard, self.path, self.headers))
            self.end_headers()
            other = {"spec": model.spec.model_dump(), "shape": "another"}
            self.wfile.write(json.dumps({"results": [other]}).encode())

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, model = probe.getsockname()[1], make_model()
    arguments, environment = start(port)
    key, (file,) = environment[KEY_VARIABLE], tmp_path.glob(".cache/rl-dlm/*")
    assert (file.stat().st_mode & 0o777, file.read_text()) == (0o600, key)
    assert key not in " ".join(arguments)
    assert key_for(f"http://elsewhere.invalid:{port}") == ""
    with patch.dict(os.environ, environment):
        guard = resolve_name(arguments[arguments.index("--middleware") + 1])(accepting)
    assert [status_of(guard, path, {}) for path in ("/collective_rpc", "/v1/completions", "/health")] == [401, 401, 200]
    assert status_of(guard, "/collective_rpc", {HEADER: key[:-1]}) == 401

    def sample(message):
        config = SamplingConfig(engine="vllm", max_new_tokens=4, vllm={"url": f"http://127.0.0.1:{port}", "retries": 0})
        with pytest.raises(UserError, match=message):
            generate(model, [[1] * 8], config)

    with HTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(UserError, match="Cannot listen"):
            start(port)
        sample("holds another model")  # which the server says only to its owner
        monkeypatch.setenv("HOME", str(tmp_path / "another user"))
        sample(f"refused this run's key.*{KEY_VARIABLE}")
        monkeypatch.setenv(KEY_VARIABLE, key)
        sample("holds another model")
        server.shutdown()


def test_each_start_has_a_new_key_unless_one_is_given(start, monkeypatch):
    assert start(0)[1][KEY_VARIABLE] != start(0)[1][KEY_VARIABLE]
    monkeypatch.setenv(KEY_VARIABLE, "given")
    assert start(0)[1][KEY_VARIABLE] == "given"


def test_a_data_parallel_server_may_serve_but_not_train():
    vllm, config = MagicMock(), MagicMock(diffusion_config=None)
    config.parallel_config = SimpleNamespace(pipeline_parallel_size=1, data_parallel_size=2)
    with patch.dict(sys.modules, {"vllm": vllm, "vllm.config.diffusion": vllm}):
        check = import_module("rl_dlm.rollout.vllm.plugin.engine_config").BlockCausalConfig.verify_and_update_config
    with pytest.raises(ValueError, match="--tensor-parallel-size"):
        check(config)
    vllm.envs.VLLM_SERVER_DEV_MODE = False
    check(config)
    assert config.attention_config.use_non_causal is True
