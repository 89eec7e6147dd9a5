"""The key without which `rl-dlm serve` answers no request. vLLM's own API key leaves its weight updates open."""

import hmac
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import urlsplit

from rl_dlm.errors import UserError

KEY_VARIABLE, HEADER = "RL_DLM_VLLM_KEY", "x-rl-dlm-key"
MIDDLEWARE = f"{__name__}.RequireKey"


def _key_file(port: int | None) -> Path:
    return Path.home() / ".cache" / "rl-dlm" / f"vllm-{socket.gethostname()}-{port}.key"  # machines may share a home


def new_key(port: int) -> str:
    """Returns the key for a server that is starting: the variable's, or a new one that only this user can read."""
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        return key
    key, path = secrets.token_hex(), _key_file(port)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", encoding="ascii", dir=path.parent, delete=False) as file:  # its mode is 0600
            file.write(key)
        Path(file.name).replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot store the server's key: {error}. Set {KEY_VARIABLE} for it and the trainer."
        ) from error
    return key


def key_for(url: str) -> str:
    """Returns the key to send to a server, or an empty one. A stored key never leaves this machine."""
    address = urlsplit(url)
    if not os.environ.get(KEY_VARIABLE) and address.hostname in ("127.0.0.1", "::1", "localhost", socket.gethostname()):
        with suppress(FileNotFoundError):
            return _key_file(address.port).read_text(encoding="ascii")
    return os.environ.get(KEY_VARIABLE, "").strip()


class RequireKey:
    """ASGI middleware that runs inside vLLM, and refuses every request without the key, except a health check."""

    def __init__(self, app: Callable[..., Any]) -> None:
        self.app, self.key = app, os.environ[KEY_VARIABLE].encode()

    async def __call__(self, scope: dict[str, Any], receive: Callable[..., Any], send: Callable[..., Any]) -> None:
        given = dict(scope.get("headers", ())).get(HEADER.encode(), b"")
        if scope["type"] == "lifespan" or scope["path"] == "/health" or hmac.compare_digest(given, self.key):
            await self.app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": f"Send the server's key as {HEADER}.".encode()})
        else:
            await send({"type": "websocket.close"})
