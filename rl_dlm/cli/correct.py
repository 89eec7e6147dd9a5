"""`rl-dlm correct`."""

from pathlib import Path
from typing import Annotated

import typer

from rl_dlm.cli.common import AsJson, Overrides, RecipeOrModel, print_json, quiet_stdout
from rl_dlm.errors import UserError, printable

MAX_BYTES = 10_000_000


def _read(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise UserError(f"{file} is over {MAX_BYTES:,} bytes, the limit. Split it.")
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {file} as UTF-8 text: {error}") from None
    if "\0" in text:
        raise UserError(f"{file} is not UTF-8 text. Save it as that.")
    return text


def correct(
    source: RecipeOrModel,
    overrides: Overrides = None,
    text: Annotated[str | None, typer.Option(help="The text to mend.")] = None,
    file: Annotated[Path | None, typer.Option(help="A UTF-8 file to mend, line by line. It is not changed.")] = None,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="Context that comes before each line.")] = "",
    margin: Annotated[float, typer.Option(min=0, max=1, help="How much likelier a new token must be.")] = 0.0,
    as_json: AsJson = False,
) -> None:
    """Mend wrong tokens with a DSL model. The text goes to standard output, and the changes to standard error."""
    from rl_dlm.recipe.load import load_recipe_or_model

    if (text is None) == (file is None):
        raise UserError("Give either --text or --file.")
    lines = (_read(file) if file else str(text)).removesuffix("\n").split("\n")
    recipe = load_recipe_or_model(source, overrides or ())
    with quiet_stdout():
        from rl_dlm.episodes.examples import PromptEncoder
        from rl_dlm.methods.dsl.correction import apply_changes, correct_lines
        from rl_dlm.models.checkpoints.load import load_model

        model = load_model(**recipe.model.model_dump())
        (prompt_ids,) = PromptEncoder(model.tokenizer, recipe.data).ids([{"prompt": prompt}])
        found = correct_lines(model, prompt_ids, lines, recipe.sampling, margin)
    for number, (line, changes) in enumerate(zip(lines, found, strict=True), 1):
        if as_json:
            print_json([{"text": apply_changes(line, changes), "changes": [change._asdict() for change in changes]}])
            continue
        print(printable(apply_changes(line, changes)))
        for change in changes:
            typer.echo(f"line {number}, column {change.start + 1}: {change.old!r} -> {change.new!r}", err=True)
