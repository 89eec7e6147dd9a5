"""`rl-dlm export`."""

from pathlib import Path
from typing import Annotated

import typer

from rl_dlm.models.config import Dtype
from rl_dlm.models.spec import Attention


def export(
    model: Annotated[str, typer.Argument(help="An adapter folder such as RUN/final, a model folder or a hub id.")],
    output_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    stock: Annotated[
        bool, typer.Option("--stock", help="Use the stock transformers class's names and config, not the authors'.")
    ] = False,
    vllm: Annotated[bool, typer.Option("--vllm", help="As --stock, with a config that vLLM serves.")] = False,
    dtype: Annotated[Dtype, typer.Option(help="auto is the dtype that the model was trained in.")] = "auto",
    base: Annotated[str | None, typer.Option(help="Where an adapter's base model is now, if it has moved.")] = None,
    attention: Annotated[Attention | None, typer.Option(help="For files that do not say.")] = None,
    block_size: Annotated[int | None, typer.Option(help="For files that do not say.")] = None,
    logit_shift: Annotated[bool | None, typer.Option(help="For files that do not say.")] = None,
    mask_token: Annotated[str | None, typer.Option(help="For files that do not say.")] = None,
) -> None:
    """Merge an adapter into its base, and write one full model.

    LLaDA, Dream, SDAR and the other published families get their authors' tensor names and config.
    """
    from rl_dlm.models.checkpoints.export import export_model

    settings = {"base": base, "attention": attention, "block_size": block_size, "mask_token": mask_token}
    layout = export_model(model, output_dir, stock=stock, vllm=vllm, dtype=dtype, logit_shift=logit_shift, **settings)
    typer.echo(f"Wrote {output_dir} in the layout of {layout}.")
