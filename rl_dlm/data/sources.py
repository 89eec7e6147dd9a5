"""Reads rows from a file, a data set folder or a hub id."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from rl_dlm.data import limits
from rl_dlm.data.config import HubSource, is_hub_id
from rl_dlm.data.files import is_pattern, read_located
from rl_dlm.data.rows import Located, tidy_rows
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row

SMALL_SET_BYTES = 1_000_000_000
"""A set whose card states at most this size is fetched whole even for a slice, so that it also loads offline."""
_UNKNOWN_SIZE = 10**18


def read_source(source: str | HubSource, default_split: str, decimal_comma: bool | None = None) -> list[Located]:
    name = source if isinstance(source, str) else source.name
    hub = HubSource(name=name) if isinstance(source, str) else source
    path = Path(name).expanduser()
    if is_hub_id(name, Path.cwd()):
        rows = _read_dataset(name, hub.config, hub.split or default_split, decimal_comma)
    elif (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        rows = _read_saved(path, hub, default_split)
    elif path.is_dir():
        rows = _read_dataset(str(path), hub.config, hub.split or default_split, decimal_comma)
    elif not path.exists() and not is_pattern(path):
        raise UserError(f"{name}: no such file or folder. A hub id reads owner/name.")
    elif hub.config or hub.split:
        raise UserError(f"{name} is a single file, so it has no `config` or `split`. Give its path alone.")
    else:
        rows = read_located(path, decimal_comma)
    if not rows:
        raise UserError(f"{name} has no rows.")
    return rows


def _read_dataset(name: str, config: str | None, split: str, decimal_comma: bool | None) -> list[Located]:
    """Reads a split through `datasets`, without the types that it would guess for text cells."""
    import datasets
    from datasets.exceptions import DatasetGenerationError

    location, is_folder = f"{name}, split {split}", Path(name).is_dir()
    try:
        builder = datasets.load_dataset_builder(name, config)
        if is_folder and builder.name == "csv":
            return _read_files(builder.config.data_files, split, decimal_comma)
        rows = list(_split_rows(builder, split, location))
        if builder.info.builder_name == "csv" and rows:
            as_text = datasets.load_dataset_builder(
                name, config, converters=dict.fromkeys(rows[0], str), na_filter=False
            )
            _restore_text(rows, _split_rows(as_text, split, location))
        elif is_folder and builder.name == "json" and _holds_dates(rows):  # JSON has none, so these were texts
            return _read_files(builder.config.data_files, split, decimal_comma)
    except UserError:
        raise
    except Exception as error:  # the hub client, its HTTP library and the builders share no base class
        cause = " ".join(str(error.__cause__ if isinstance(error, DatasetGenerationError) else error).split())
        raise UserError(
            f"Cannot load split {split!r} of the data set {name}: {cause.rstrip('.'):.400}. "
            "Check its name, `config` and `split`, or give local files as data.train and data.eval."
        ) from error
    return _numbered(rows, location)


def _parts(split: str, sizes: Mapping[str, int]) -> list[Any]:
    """Resolves a split such as `train[:10%]+test` into ranges of rows. A split not in `sizes` counts as endless."""
    from datasets import ReadInstruction

    endless = dict.fromkeys(re.findall(r"[\w.]+", split), _UNKNOWN_SIZE)
    return list(ReadInstruction.from_spec(split).to_absolute(endless | dict(sizes)))


def _split_rows(builder: Any, split: str, location: str) -> Iterator[Row]:
    """Yields a split's rows. A slice with a known end is streamed, since `datasets` would prepare the whole set."""
    sizes = {name: info.num_examples for name, info in (builder.info.splits or {}).items() if info.num_examples}
    parts = _parts(split, sizes)
    if has_end := all(part.to < _UNKNOWN_SIZE // 1000 for part in parts):
        limits.SPLIT_ROWS.check(sum(part.to - part.from_ for part in parts), location)
    if has_end and "[" in split and not 0 < (builder.info.download_size or 0) <= SMALL_SET_BYTES:
        for part in parts:
            yield from islice(builder.as_streaming_dataset(part.splitname), part.from_, part.to)
        return
    builder.download_and_prepare()
    dataset = builder.as_dataset(split)
    limits.SPLIT_ROWS.check(len(dataset), location)
    yield from dataset


def _holds_dates(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, datetime) or any(map(_holds_dates, inner))


def _restore_text(typed: Sequence[Row], texts: Iterable[Row]) -> None:
    """Makes a column text again if its guessed type has changed a cell, as from `007` to 7 or from `NA` to None."""
    pairs = list(zip(typed, texts, strict=True))
    for name in typed[0]:
        if any(text[name] not in (row[name], "" if row[name] is None else str(row[name])) for row, text in pairs):
            for row, text in pairs:
                row[name] = text[name]


def _read_files(files: Mapping[str, Sequence[str]], split: str, decimal_comma: bool | None) -> list[Located]:
    """Reads a split of a folder as its files read alone, and only as many of them as a slice needs."""
    rows: dict[str, list[Located]] = {}
    for part in (parts := _parts(split, {})):
        if part.splitname not in files:
            raise ValueError(f"its splits are {', '.join(files)}")
        needed = max(other.to for other in parts if other.splitname == part.splitname)
        shards = (row for file in files[part.splitname] for row in read_located(file, decimal_comma))
        rows[part.splitname] = list(islice(shards, needed))
    parts = _parts(split, {name: len(each) for name, each in rows.items()})
    return [row for part in parts for row in rows[part.splitname][part.from_ : part.to]]


def _read_saved(path: Path, source: HubSource, default_split: str) -> list[Located]:
    """Reads a folder from `save_to_disk`, which `load_dataset` refuses."""
    import datasets

    try:
        saved = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot load the saved data set {path}: {error}") from error
    splits = saved if isinstance(saved, datasets.DatasetDict) else {None: saved}
    split = source.split or (None if None in splits else default_split)
    if source.config or split not in splits:
        raise UserError(f"{path} comes from save_to_disk: it has no `config`, and `split` is one of {list(splits)}.")
    location = f"{path}, split {split}" if split else str(path)
    limits.SPLIT_ROWS._replace(fix="Save a part of it.").check(len(splits[split]), location)
    return _numbered(splits[split], location)


def _numbered(rows: Iterable[Row], location: str) -> list[Located]:
    return tidy_rows((f"{location}, row {number}", row) for number, row in enumerate(rows, 1))
