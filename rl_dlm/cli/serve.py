"""`rl-dlm serve`."""

import os
import shutil
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from rl_dlm.distributed.launch import stay_on_loopback
from rl_dlm.errors import UserError
from rl_dlm.rollout.vllm.key import KEY_VARIABLE, MIDDLEWARE, new_key

LOOPBACK = "127.0.0.1"


def serve(
    folder: Annotated[Path, typer.Argument(help="A model from `rl-dlm export --vllm`.")],
    options: Annotated[list[str] | None, typer.Argument(metavar="[-- VLLM_OPTIONS]", help="For `vllm serve`.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK,
    port: Annotated[int, typer.Option(help="The port to listen on.")] = 8000,
    vllm: Annotated[str | None, typer.Option(help="The vllm program, if it is in another environment.")] = None,
) -> None:
    """Start a vLLM server that takes weight updates from its owner alone, with usage statistics off."""
    program = shutil.which(
        vllm or "vllm", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    )
    if program is None:
        raise UserError("There is no vllm program. In your clone, run pip install '.[vllm]', or name one with --vllm.")
    if not (folder / "config.json").is_file() or b'"rl_dlm"' not in (folder / "config.json").read_bytes():
        raise UserError(f"{folder} was not exported for vLLM. Run: rl-dlm export MODEL FOLDER --vllm")
    try:  # A second server must not replace the key of one that is running.
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from error
    stay_on_loopback()
    # vLLM 0.36 reloads weights in place by default, which its CPU backend cannot do. 0.35 always reloads by layers.
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK, "VLLM_RELOAD_MODE": "layerwise"}
    # Its development mode adds the routes for weight updates. Only its Python front end can run our middleware.
    required = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_USE_RUST_FRONTEND": "0", KEY_VARIABLE: new_key(port)}
    ours = ["--host", host, "--port", str(port), "--middleware", MIDDLEWARE]
    os.execve(program, [program, "serve", str(folder), *ours, *(options or ())], defaults | dict(os.environ) | required)
