"""Records where a model's weights came from: `Source` in memory, and diffusion.json in a saved folder."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt, ValidationError

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.files import ADAPTER_CONFIG, Checkpoint, locate, read_json
from rl_dlm.models.checkpoints.stored import files_digest, files_fingerprint
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.section import Section

RECORD = "diffusion.json"
VERSION = 1
AUTHORS_FOLDER = "authors"
MERGED_FOLDER = "merged"
BASE_FOLDER = "base"

Files = dict[str, bytes]


class Base(Section):
    """Identifies the full model that an adapter was trained on."""

    name: str
    """A hub id or an absolute path."""
    commit: str | None = None
    """The commit, if `name` is a hub id."""
    relative_path: str | None = None
    """The path from the adapter's folder, which finds a base that moved with it."""
    digest: str | None = None
    """The hash of all its weights."""
    fingerprint: str | None = None
    """The hash of a sample of its weights, in an adapter that was saved without a digest."""

    def matches(self, files: list[Path]) -> bool:
        """Says whether these files hold this base's weights."""
        return files_digest(files) == self.digest if self.digest else files_fingerprint(files) == self.fingerprint

    def seen_from(self, folder: Path) -> "Base":
        """Returns this base with its path relative to the adapter's `folder`. A hub model needs no path."""
        if self.commit:
            return self
        return self.model_copy(update={"relative_path": Path(os.path.relpath(self.name, folder.resolve())).as_posix()})


class Record(Section):
    """The content of diffusion.json."""

    version: int = VERSION
    spec: DiffusionSpec
    dtype: Literal["float32", "bfloat16"]
    """The dtype that the model was trained in."""
    base: Base | None = None
    """The adapter's base model, or None in a full model's folder."""
    merged_adapters: NonNegativeInt = 0
    """How many earlier adapters, in merged/0, merged/1 and so on, go on the base before this one."""
    load_in_4bit: bool = False

    def write(self, folder: Path) -> None:
        (folder / RECORD).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


@dataclass(frozen=True)
class Source:
    """What saving needs to know about the checkpoint that a model was loaded from.

    It holds the content of files and not their paths, because their folders may be deleted while the model trains.
    """

    base: Base | None = None
    """The base for a new adapter, or None if no folder holds those weights."""
    merged_adapters: tuple[Files, ...] = field(default=(), repr=False)
    in_authors_layout: bool = False
    """Whether the base's files are those of a published family, which no stock class reads."""
    authors_files: Files = field(default_factory=dict, repr=False)
    """A published family's config, tokenizer and code, for export."""
    folders: tuple[Path, ...] = ()
    """Where the model was loaded from, with an adapter's base. A run must not delete these."""
    loaded_digest: str | None = None
    """The parameters' hash as loaded. It shows whether they were trained or edited before an adapter was added."""

    @property
    def is_stock(self) -> bool:
        """Whether transformers can load an adapter's base. One that is saved inside the adapter's folder it can."""
        return self.base is None or not self.in_authors_layout


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_record(folder: Path) -> Record | None:
    """Reads a folder's diffusion.json, or returns None if it has none."""
    path = folder / RECORD
    if not path.exists():
        return None
    content = read_json(path)
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise UserError(f"{path} has version {version}, and this release reads up to {VERSION}. Upgrade rl-dlm.")
    try:
        return Record.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{path} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from error


def is_adapter(folder: Path) -> bool:
    """Says whether a folder holds an adapter, and not a full model."""
    record = read_record(folder)
    return record.base is not None if record else (folder / ADAPTER_CONFIG).exists()


def find_base(adapter: Path, new_place: str | None = None, *, check_weights: bool = True) -> Checkpoint:
    """Finds the full model that an adapter was trained on, at `new_place` or else where the adapter says it is.

    With `check_weights`, a model whose weights differ from the recorded ones is refused.
    """
    advice = "Set `base` (model.base in a recipe, --base for export) to the folder or hub id where it is now."
    record = read_record(adapter)
    base = record.base if record else None
    places: list[tuple[str, str | None]]
    if new_place:
        places = [(new_place, base.commit if base and base.name == new_place else None)]
    elif base:
        nearby = [(os.path.normpath(adapter / base.relative_path), None)] if base.relative_path else []
        places = [*nearby, (base.name, base.commit)]
    else:  # Saved by peft alone.
        config = read_json(adapter / ADAPTER_CONFIG)
        if not config.get("base_model_name_or_path"):
            raise UserError(f"The adapter {adapter} names no base model. {advice}")
        places = [(config["base_model_name_or_path"], config.get("revision"))]
    problems = []
    for name, revision in dict.fromkeys(places):
        try:
            checkpoint = locate(name, revision)
            if is_adapter(checkpoint.folder):
                problems.append(f"{name} is an adapter, not a full model.")
            elif base and check_weights and not base.matches(checkpoint.weight_files()):
                problems.append(f"{name} holds other weights than the adapter was trained on.")
            else:
                return checkpoint
        except UserError as error:
            problems.append(str(error))
    raise UserError(" ".join([f"Cannot find the base model of the adapter {adapter}.", *problems, advice]))
