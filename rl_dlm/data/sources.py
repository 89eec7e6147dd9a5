"""Reads rows from a file, a data set folder or a hub id."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from rl_dlm.data.config import HubSource, is_hub_id
from rl_dlm.data.files import is_pattern, read_located
from rl_dlm.data.rows import Located, tidy_rows
from rl_dlm.errors import UserError
from rl_dlm.rewards.cells import Row

MAX_HUB_ROWS = 2_000_000


def is_local(source: str | HubSource) -> bool:
    return not is_hub_id(source if isinstance(source, str) else source.name, Path.cwd())


def read_source(source: str | HubSource, default_split: str, decimal_comma: bool | None = None) -> list[Located]:
    name = source if isinstance(source, str) else source.name
    hub = HubSource(name=name) if isinstance(source, str) else source
    path = Path(name).expanduser()
    if not is_local(source):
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
    import datasets

    try:
        if Path(name).is_dir() and (builder := datasets.load_dataset_builder(name, config)).name == "csv":
            return _read_tables(builder.config.data_files, split, decimal_comma)
        dataset = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the hub client, its HTTP library and the builders share no base class
        raise UserError(
            f"Cannot load split {split!r} of the data set {name}: {error}\n"
            "Check its name, `config` and `split`, or give local files as data.train and data.eval."
        ) from error
    return _dataset_rows(dataset, f"{name}, split {split}")


def _read_tables(files: Mapping[str, Sequence[str]], split: str, decimal_comma: bool | None) -> list[Located]:
    """Reads a split of a folder of CSV files as the files themselves read. `datasets` only finds and slices them."""
    from datasets import ReadInstruction

    names = files.keys() & set(re.findall(r"\w+", split))
    if not names:
        raise UserError(f"its splits are {', '.join(files)}.")
    rows = {name: [row for file in files[name] for row in read_located(file, decimal_comma)] for name in names}
    parts = ReadInstruction.from_spec(split).to_absolute({name: len(each) for name, each in rows.items()})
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
    return _dataset_rows(splits[split], f"{path}, split {split}" if split else str(path))


def _dataset_rows(dataset: Collection[Row], name: str) -> list[Located]:
    if len(dataset) > MAX_HUB_ROWS:
        raise UserError(
            f"{name} has {len(dataset):,} rows, over the limit of {MAX_HUB_ROWS:,}. "
            "Take a slice, such as split: 'train[:100000]'."
        )
    return tidy_rows((f"{name}, row {number}", row) for number, row in enumerate(dataset, 1))
