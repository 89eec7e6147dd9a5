"""`rl-dlm lm-eval`."""

import argparse
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

import typer

from rl_dlm.cli.common import Processes, hand_over_to_workers
from rl_dlm.errors import UserError

# lm-eval's own defaults are its model `hf`, on cuda:0, one request at a time.
DEFAULTS = {"model": "rl-dlm", "device": "auto", "batch_size": "auto"}
HELP = """rl-dlm lm-eval --model_args pretrained=FOLDER[,KEY=VALUE...] --tasks NAME [--processes N]

This is lm-eval's own command line, but --model is rl-dlm, and --device and --batch_size are auto. Besides pretrained,
--model_args takes peft, estimator, mc_num, check_greedy, max_length, chat_template_kwargs, and the keys of a recipe's
`model` and `sampling`, such as dtype, steps_per_block and threshold. docs/lm-eval.md describes them. lm-eval's own help
follows.
"""


def _with_defaults(arguments: list[str]) -> list[str]:
    """Puts our defaults before the arguments of a run, unless its --config file has that key."""
    from rl_dlm.recipe.tree import parse_yaml

    if not arguments or arguments[0] in ("ls", "validate"):
        return arguments
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", "-C", type=Path)
    file = parser.parse_known_args(arguments)[0].config
    config = parse_yaml(file.read_bytes(), str(file)) if file and file.is_file() else None
    defaults = [
        f"--{key}={value}" for key, value in DEFAULTS.items() if not isinstance(config, dict) or key not in config
    ]
    return ["run", *defaults, *arguments[arguments[0] == "run" :]]


def lm_eval(context: typer.Context, processes: Processes = 1) -> None:
    """Run EleutherAI's lm-eval, with its own arguments: --model_args pretrained=FOLDER --tasks NAME."""
    if find_spec("lm_eval") is None:
        raise UserError("lm-eval is not installed. In your clone, run: pip install '.[lm-eval]'")
    hand_over_to_workers(processes)
    from lm_eval.__main__ import cli_evaluate

    import rl_dlm.evaluation.lm_eval_model  # noqa: F401 (registers the model)
    from rl_dlm.distributed import ranks

    sys.argv = ["rl-dlm lm-eval", *_with_defaults(context.args)]
    if not context.args or {"-h", "--help"} & set(context.args):
        print(HELP)
    try:
        cli_evaluate()
    except ValueError as error:
        if "lm_eval" not in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts:
            raise
        few = " Each process needs a document of every task." * (processes > 1 and "any docs" in str(error))
        raise UserError(f"lm-eval: {error}{few}") from None
    ranks.leave()
