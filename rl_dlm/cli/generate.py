"""`rl-dlm generate`."""

from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from rl_dlm.cli.common import AsJson, RecipeOrModel, print_json, quiet_stdout
from rl_dlm.errors import UserError, printable
from rl_dlm.rollout.rollout import Rollout

if TYPE_CHECKING:
    from rl_dlm.episodes.episode import Episode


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


def _record(episode: "Episode") -> dict[str, Any]:
    """Describes an episode for --json. If it can have several turns, each has its ids in `turns`."""
    turns = [
        {"completion_ids": each.completion_ids, "reveal_steps": each.reveal_steps}
        for each in (turn.rollout for turn in episode.turns)
    ]
    ids = {"turns": turns} if episode.messages else turns[0]
    completion = episode.messages or episode.text
    return {"prompt": episode.row["prompt"], "completion": completion, **ids, "passes": episode.passes}


def _show(episode: "Episode", model: Any, steps: bool) -> None:
    rollouts = (turn.rollout for turn in episode.turns)
    for message in episode.messages or [{"role": "assistant"}]:
        rollout = next(rollouts) if message["role"] == "assistant" else None
        if rollout and steps:
            show_steps(rollout, model)
        speaker = f"{message['role']}: " if episode.messages else ""
        print(printable(speaker + (rollout.text if rollout else message["content"])))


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
    """Complete prompts, with the recipe's `model`, `sampling`, `turns`, `data.chat` and `data.chat_template_kwargs`."""
    from rl_dlm.recipe.load import load_recipe_or_model

    if steps and as_json:
        raise UserError("--show-steps cannot go with --json, whose `reveal_steps` says the same.")
    recipe, rows = load_recipe_or_model(source, overrides or ()), [{"prompt": text} for text in prompt or [""]]
    with quiet_stdout():
        from rl_dlm.episodes.dialogue import episode_source
        from rl_dlm.episodes.examples import Example
        from rl_dlm.episodes.toolbox import Toolbox
        from rl_dlm.models.checkpoints.load import load_model
        from rl_dlm.rollout.sampler import make_sampler

        toolbox = Toolbox(recipe.turns) if recipe.turns else None
        model = load_model(**recipe.model.model_dump())
        episodes = episode_source(model, recipe.data, toolbox)
        examples = {(seed, 0, at): Example(rows[at], ids) for at, ids in enumerate(episodes.prompts.ids(rows))}
        groups = episodes.sample(make_sampler(model, recipe.sampling), examples, samples)
    for index, episode in enumerate(chain(*groups)):
        if as_json:
            print_json([_record(episode)])
            continue
        if index:
            print("-" * 40)
        _show(episode, model, steps)
