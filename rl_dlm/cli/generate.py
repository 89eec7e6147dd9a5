"""`rl-dlm generate`."""

from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from rl_dlm.cli.common import AsJson, RecipeOrModel, print_json, quiet_stdout
from rl_dlm.errors import UserError, printable
from rl_dlm.rollout.rollout import Rollout


def show_steps(rollout: Rollout, model: Any) -> None:
    """A line for each step: the open blocks, with what the step revealed in reverse video."""
    console = Console(highlight=False, soft_wrap=True)
    start = len(rollout.prompt_ids)
    ends = [model.spec.block_end(start, rollout.block_size, start + i) for i in range(len(rollout.response_ids))]
    pieces = [printable(model.tokenizer.decode([token])).replace("\n", "\\n") for token in rollout.response_ids]
    for step in sorted(set(rollout.reveal_steps)):
        open_ends = [end for end, revealed in zip(ends, rollout.reveal_steps, strict=True) if revealed >= step]
        last = max(end for end, revealed in zip(ends, rollout.reveal_steps, strict=True) if revealed == step)
        line = Text(f"block {(open_ends[0] - ends[0]) // rollout.block_size + 1:>2}  step {step + 1:>3}  ")
        for piece, end, revealed in zip(pieces, ends, rollout.reveal_steps, strict=True):
            if open_ends[0] <= end <= last:
                line.append("░" if revealed > step else piece, "reverse" if revealed == step else "")
        console.print(line)


def generate(
    source: RecipeOrModel,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as sampling.temperature=0.")
    ] = None,
    prompt: Annotated[list[str] | None, typer.Option("--prompt", "-p", help="Can be repeated. Default: none.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="Completions for each prompt.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the random draws.")] = 0,
    steps: Annotated[bool, typer.Option("--show-steps", help="Show how each block was denoised.")] = False,
    as_json: AsJson = False,
) -> None:
    """Complete prompts, with the recipe's `model`, `sampling`, `data.chat` and `data.chat_template_kwargs`."""
    from rl_dlm.recipe.load import load_recipe_or_model

    if steps and as_json:
        raise UserError("--show-steps cannot go with --json, whose `reveal_steps` says the same.")
    recipe, prompt = load_recipe_or_model(source, overrides or ()), prompt or [""]
    with quiet_stdout():
        from rl_dlm.episodes.examples import PromptEncoder
        from rl_dlm.episodes.generate import generate
        from rl_dlm.models.checkpoints.load import load_model

        model = load_model(**recipe.model.model_dump())
        prompts = PromptEncoder(model.tokenizer, recipe.data).ids([{"prompt": text} for text in prompt])
        rollouts = generate(model, prompts, recipe.sampling, samples, seed)
    for index, rollout in enumerate(rollouts):
        if as_json:
            ids = {
                "completion_ids": rollout.completion_ids,
                "reveal_steps": rollout.reveal_steps,
                "passes": rollout.passes + rollout.extra_passes,
            }
            print_json([{"prompt": prompt[index // samples], "completion": rollout.text, **ids}])
            continue
        if index:
            print("-" * 40)
        if steps:
            show_steps(rollout, model)
        print(printable(rollout.text))
