"""Writes and hashes safetensors files, and reads their tensors lazily, each only when it is needed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.models.fingerprint import fingerprint

_TENSORS_PER_MAPPING = 32
_HASHING_THREADS = 8
_BYTES_PER_READ = 2**20


@dataclass(frozen=True)
class StoredTensor:
    """A tensor, or some rows of one, that stays on disk until it is indexed."""

    file: Any
    name: str
    rows: slice | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.file.get_slice(self.name).get_shape()
        return tuple(shape) if self.rows is None else (len(range(shape[0])[self.rows]), *shape[1:])

    @property
    def dtype(self) -> str:
        return self.file.get_slice(self.name).get_dtype()

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.file.get_tensor(self.name)
        return (tensor if self.rows is None else tensor[self.rows].clone())[index]


@dataclass(frozen=True)
class StoredExperts:
    """A layer's expert matrices on disk. Indexing reads them straight into the stock class's stacked tensor."""

    matrices: Sequence[StoredTensor]
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> Tensor:
        first = self.matrices[0][...]
        stacked = first.new_empty(len(self.matrices), *first.shape)
        for slot, matrix in zip(stacked, self.matrices, strict=True):
            slot.copy_(matrix[...])
        return stacked.view(self.shape)[index]


def open_tensors(files: Sequence[Path], *, mapped: bool = False) -> dict[str, StoredTensor]:
    """Opens safetensors files, and returns their tensors by name, still unread.

    Unless `mapped`, reading makes a copy: a model then neither depends on the files nor keeps their pages resident.
    """
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        try:
            file = safe_open(path, "pt", backend="mmap" if mapped else "pread")
        except (SafetensorError, OSError) as error:
            raise UserError(f"Cannot read {path} ({error}). Copy or download it again.") from error
        tensors |= {name: StoredTensor(file, name) for name in file.offset_keys()}
    return tensors


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Writes a safetensors file with the permissions of any new file. A failed write raises OSError."""
    path.touch()
    mode = path.stat().st_mode  # safetensors renames a private temporary file into place
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    if path.stat().st_mode != mode:  # a mounted bucket has one mode for all files, and may refuse a change
        path.chmod(mode)


def _mapped_in_name_order(files: Sequence[Path]) -> Iterator[Tensor]:
    """Yields the files' tensors, memory-mapped, in the order of their names.

    The files are mapped anew now and then, since touching a tensor can keep megabytes of them resident.
    """
    places = sorted((name, path) for path in files for name in open_tensors([path]))
    for start in range(0, len(places), _TENSORS_PER_MAPPING):
        batch = places[start : start + _TENSORS_PER_MAPPING]
        mapped = {path: safe_open(path, "pt") for path in {path for _, path in batch}}
        yield from (mapped[path].get_tensor(name) for name, path in batch)


def files_fingerprint(files: Sequence[Path]) -> str:
    """Computes the fingerprint of the weights in `files`, whichever way they are sharded."""
    return fingerprint(_mapped_in_name_order(files))


def _bytes_digest(path: Path, start: int, end: int) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        for offset in range(file.seek(start), end, _BYTES_PER_READ):
            digest.update(file.read(min(_BYTES_PER_READ, end - offset)))
    return digest.hexdigest()


def files_digest(files: Sequence[Path]) -> str:
    """Hashes the name, dtype, shape and every byte of each tensor in `files`, whichever way they are sharded.

    Adapters and runs store the result, so it must never change.
    """
    tensors = {}
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        for path in files:
            names = open_tensors([path])  # refuses a damaged header
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for name in names:
                    start, end = (file.tell() + offset for offset in header[name]["data_offsets"])
                    tensors[name] = header[name], pool.submit(_bytes_digest, path, start, end)
    entries = sorted((name, entry["dtype"], entry["shape"], job.result()) for name, (entry, job) in tensors.items())
    return xxhash.xxh3_128_hexdigest(json.dumps(entries).encode())
