"""`rl-dlm generate`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from rl_dlm.cli.common import AsJson, print_json, quiet_stdout
from rl_dlm.errors import UserError
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.terminal import printable


def show_steps(rollout: Rollout, model: Any) -> None:
    """A line for each step: the open block, with what the step revealed in reverse video."""
    console = Console(highlight=False, soft_wrap=True)
    start = len(rollout.prompt_ids)
    ends = [model.spec.block_end(start, rollout.block_size, start + i) for i in range(len(rollout.response_ids))]
    pieces = [printable(model.tokenizer.decode([token])).replace("\n", "\\n") for token in rollout.response_ids]
    for step in range(rollout.passes):
        block = ends[rollout.reveal_steps.index(step)]
        line = Text(f"block {(block - ends[0]) // rollout.block_size + 1:>2}  step {step + 1:>3}  ")
        for piece, end, revealed in zip(pieces, ends, rollout.reveal_steps, strict=True):
            if end == block:
                line.append("░" if revealed > step else piece, "reverse" if revealed == step else "")
        console.print(line)


def generate(
    source: Annotated[str, typer.Argument(metavar="RECIPE_OR_MODEL", help="A recipe, a model folder or a hub id.")],
    prompt: Annotated[list[str], typer.Option("--prompt", "-p", help="Can be repeated.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as sampling.temperature=0.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="Completions for each prompt.")] = 1,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    steps: Annotated[bool, typer.Option("--show-steps", help="Show how each block was denoised.")] = False,
    as_json: AsJson = False,
) -> None:
    """Complete prompts, with the recipe's `model`, `sampling` and `data.chat`."""
    from rl_dlm.recipe import build_recipe, bundled_names, load_recipe

    if steps and as_json:
        raise UserError("--show-steps cannot go with --json, whose `reveal_steps` says the same.")
    if source in bundled_names() or Path(source).is_file() or Path(source).suffix in (".yaml", ".yml"):
        recipe = load_recipe(source, overrides or ())
    else:
        recipe = build_recipe({"model": source, "data": {"train": "unused.jsonl"}}, overrides or (), source)
    with quiet_stdout():
        from rl_dlm.episodes import as_model_prompt
        from rl_dlm.models.load import load_model
        from rl_dlm.rollout.sampler import generate

        model = load_model(**recipe.model.model_dump())
        prompts = [as_model_prompt(text, model.tokenizer, recipe.data.chat) for text in prompt]
        rollouts = generate(model, prompts, recipe.sampling, samples, seed)
    for index, rollout in enumerate(rollouts):
        if as_json:
            ids = {"completion_ids": rollout.completion_ids, "reveal_steps": rollout.reveal_steps}
            print_json([{"prompt": prompt[index // samples], "completion": rollout.text, **ids}])
            continue
        if index:
            print("-" * 40)
        if steps:
            show_steps(rollout, model)
        print(printable(rollout.text))
