"""Exports a model with its adapters merged, in the authors' layout if it comes from a published family."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import load

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.extra_weights import write_extra_weights
from rl_dlm.models.checkpoints.families import find_family
from rl_dlm.models.checkpoints.files import UNUSED_WEIGHTS, locate, read_json
from rl_dlm.models.checkpoints.for_vllm import mark_for_vllm, require_servable
from rl_dlm.models.checkpoints.layout import to_authors
from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.checkpoints.save import record_of, save_model, untied, write_shards
from rl_dlm.models.checkpoints.source import is_adapter, read_record, write_files
from rl_dlm.models.checkpoints.stored import open_tensors
from rl_dlm.models.checkpoints.tokenizer import save_tokenizer
from rl_dlm.models.diffusion_lm import DiffusionLM

logger = logging.getLogger(__name__)


def _default_dtype(name: str) -> str:
    """Returns the dtype that a model was trained in or, if none is recorded, the smallest that loses nothing."""
    checkpoint = locate(name)
    if record := read_record(checkpoint.folder):
        return record.dtype
    if is_adapter(checkpoint.folder):
        return "float32"
    matrices = [tensor for tensor in open_tensors(checkpoint.weight_files()).values() if len(tensor.shape) > 1]
    return "bfloat16" if all(matrix.dtype == "BF16" for matrix in matrices) else "float32"


def _write_as_authors(model: DiffusionLM, folder: Path) -> None:
    backbone, files = model.backbone, dict(model.source.authors_files)
    family = find_family(config := json.loads(files["config.json"]))
    dtype = backbone.get_input_embeddings().weight.dtype
    parameters = dict(backbone.named_parameters())  # Buffers, such as routers' biases, keep their dtype.
    stock = untied(backbone.state_dict(), backbone)
    tensors = to_authors({name: t.to(dtype) if name in parameters else t for name, t in stock.items()}, family, config)
    if family.second_copy:
        second, first = family.second_copy
        buffers = to_authors({name: t for name, t in stock.items() if name not in parameters}, family, config)
        tensors |= {second + name.removeprefix(first): buffer.clone() for name, buffer in buffers.items()}
    if UNUSED_WEIGHTS in files:
        tensors |= load(files.pop(UNUSED_WEIGHTS))
    # Their tokenizer files too: the transformers releases that run their code cannot read the ones saved here.
    write_files(files, folder)
    if isinstance(template := getattr(model.tokenizer, "chat_template", None), str):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    write_shards(tensors, folder)
    record_of(model).write(folder)
    if model.extra_weights is not None:
        write_extra_weights(model.extra_weights, folder, {})


def _mark_for_transformers(model: DiffusionLM, folder: Path) -> None:
    """Tells transformers' own classes the mask token, and the attention pattern where they have it."""
    spec, config = model.spec, read_json(folder / "config.json")
    config["mask_token_id"] = spec.mask_id
    if spec.block_causal:
        logger.warning("transformers has no %s attention: give its class a 4D mask, or use load_model.", spec.attention)
    elif not model.is_encoder:
        config["is_causal"] = False
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    if model.tokenizer is not None and (token := model.tokenizer.added_tokens_decoder.get(spec.mask_id)):
        model.tokenizer.mask_token = token.content  # an ordinary token would be split off in every text
        save_tokenizer(model.tokenizer, folder)


def _require_empty(folder: Path, but: Path | None = None) -> None:
    if folder.exists() and (not folder.is_dir() or any(path != but for path in folder.glob("*"))):
        raise UserError(f"{folder} already exists and is not an empty folder. Choose another, or delete it.")


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder whose files then move into `folder`. A failure leaves nothing behind."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".partial-") as name:
            yield (partial := folder / Path(name).name)
            _require_empty(folder, but=partial)  # another program may have written there meanwhile
            for path in sorted(
                partial.iterdir(), key=lambda path: path.name == "config.json"
            ):  # which makes it a model
                path.rename(folder / path.name)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error}. Make room there, or choose another folder.") from error
    finally:
        for path in created:
            with suppress(OSError):  # it is not empty
                path.rmdir()


def export_model(
    name: str, output_dir: Path, *, stock: bool = False, vllm: bool = False, dtype: str = "auto", **settings: Any
) -> str:
    """Exports the model `name` to `output_dir`, completely or not at all, and returns the name of the layout.

    `stock` writes the stock class's names, `vllm` writes a folder for vLLM, and `settings` go to `load_model`.
    """
    _require_empty(output_dir)
    dtype = _default_dtype(name) if dtype == "auto" else dtype
    model = load_model(name, dtype=dtype, device="cpu", load_in_4bit=False, **settings)
    if vllm:
        require_servable(model)
    stock = stock and model.spec.mask_id is not None  # transformers' own class reads DiffusionGemma's published layout
    authors_config = None if stock or vllm else model.source.authors_files.get("config.json")
    with _filling(output_dir) as partial:
        (_write_as_authors if authors_config else save_model)(model, partial)
        if vllm:
            mark_for_vllm(model, partial)
        elif not authors_config:
            _mark_for_transformers(model, partial)
    return find_family(json.loads(authors_config)).name if authors_config else type(model.backbone).__name__
