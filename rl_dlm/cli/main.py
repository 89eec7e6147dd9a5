"""The `rl-dlm` command."""

import errno
import gc
import logging
import os
import sys
import threading
import traceback

import typer

from rl_dlm.cli import (
    bench,
    correct,
    evaluate,
    export,
    first_hour,
    generate,
    lm_eval,
    runs,
    score,
    serve,
    train,
    variance,
)
from rl_dlm.distributed import launch
from rl_dlm.errors import Interrupted, UserError, printable
from rl_dlm.secrets import hide

app = typer.Typer(
    help="RL post-training for masked diffusion language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    train.demo,
    train.train,
    train.sft,
    first_hour.first_hour,
    generate.generate,
    correct.correct,
    score.score,
    export.export,
    variance.variance,
    runs.sweep,
    runs.compare,
    runs.plot,
    runs.report,
    bench.bench,
    serve.serve,
):
    app.command()(command)
app.command("eval")(evaluate.evaluate)
app.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True}, add_help_option=False)(
    lm_eval.lm_eval
)


def _fail(message: str, code: int) -> None:
    if not launch.is_worker():
        print(printable(message), file=sys.stderr)
        sys.exit(code)
    launch.report_failure(printable(message))
    # An orderly exit would wait for peers that are waiting for this rank.
    os._exit(code)


def _is_full_disk(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _report_thread(failure: threading.ExceptHookArgs) -> None:
    if not _is_full_disk(failure.exc_value):  # TensorBoard's writer raises that again on the main thread
        threading.__excepthook__(failure)


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)  # about a kernel that we switch off
    gc.set_threshold(50_000)  # torch and transformers make a million lasting objects as they import
    threading.excepthook = _report_thread
    try:
        app(prog_name="rl-dlm")
    except UserError as error:
        _fail(f"Error: {error}", 1)
    except Interrupted as stop:
        _fail(str(stop), 128 + stop.signal_number)
    except Exception as error:
        if _is_full_disk(error):
            _fail(f"Error: {error}. Free some space, and repeat the command; for a run, with --resume.", 1)
        if not launch.is_worker():
            raise
        _fail(f"Process {os.environ['RANK']} failed:\n{hide(traceback.format_exc())}", 1)
