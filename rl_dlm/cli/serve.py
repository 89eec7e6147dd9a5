"""`rl-dlm serve`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from rl_dlm.errors import UserError

LOOPBACK = "127.0.0.1"


def serve(
    folder: Annotated[Path, typer.Argument(help="A model from `rl-dlm export --vllm`.")],
    options: Annotated[list[str] | None, typer.Argument(metavar="[-- VLLM_OPTIONS]", help="For `vllm serve`.")] = None,
    host: Annotated[str, typer.Option(help="Whoever can reach it can replace its weights.")] = LOOPBACK,
    port: Annotated[int, typer.Option(help="The port to listen on.")] = 8000,
    vllm: Annotated[str | None, typer.Option(help="The vllm program, if it is in another environment.")] = None,
) -> None:
    """Start a vLLM server that takes weight updates, on loopback and with usage statistics off."""
    program = shutil.which(
        vllm or "vllm", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    )
    if program is None:
        raise UserError("There is no vllm program. In your clone, run pip install '.[vllm]', or name one with --vllm.")
    if not (folder / "config.json").is_file() or b'"rl_dlm"' not in (folder / "config.json").read_bytes():
        raise UserError(f"{folder} was not exported for vLLM. Run: rl-dlm export MODEL FOLDER --vllm")
    private = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
    # vLLM 0.36 reloads weights in place by default, which its CPU backend cannot do. 0.35 always reloads by layers.
    defaults = private | {"VLLM_RELOAD_MODE": "layerwise"}
    # Its development mode adds the routes for weight updates.
    environment = defaults | dict(os.environ) | {"VLLM_SERVER_DEV_MODE": "1"}
    os.execve(
        program, [program, "serve", str(folder), "--host", host, "--port", str(port), *(options or ())], environment
    )
