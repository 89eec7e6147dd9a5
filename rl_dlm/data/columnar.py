"""Reads Parquet and Arrow files. A few bytes of either can stand for gigabytes, so each is measured first."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import compute, parquet, types

from rl_dlm.data import limits
from rl_dlm.errors import UserError

_ZSTD_OR_LZ4 = re.compile(rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18")
_LENGTHS = dict.fromkeys([pyarrow.string(), pyarrow.large_string()], compute.utf8_length)
_LENGTHS |= dict.fromkeys([pyarrow.binary(), pyarrow.large_binary()], compute.binary_length)


def read_columnar(path: Path) -> Iterator[tuple[str, Any]]:
    number = 0
    try:
        with pyarrow.memory_map(str(path)) as source:
            for batch in _parquet(source, path) if path.suffix.lower() == ".parquet" else _arrow(source, path):
                for record in batch.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} is not a readable {path.suffix[1:].title()} file: {cause}") from None


def _parquet(source: Any, path: Path) -> Iterable[Any]:
    metadata = parquet.read_metadata(source)
    groups = range(metadata.num_row_groups)
    chunks = [metadata.row_group(group).column(index) for group in groups for index in range(metadata.num_columns)]
    limits.FILE_ROWS.check(metadata.num_rows, path)
    limits.FILE_CELLS.check(sum(chunk.num_values for chunk in chunks), path)
    limits.FILE_BYTES.check(sum(chunk.total_uncompressed_size for chunk in chunks), path)
    # Read as a dictionary, a text that many rows share takes memory once. Shared prefixes can only be read in few rows.
    prefixed = {chunk.path_in_schema for chunk in chunks if "DELTA_BYTE_ARRAY" in chunk.encodings}
    shared = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page} - prefixed
    file = parquet.ParquetFile(source, read_dictionary=list(shared))
    _measure((batch for group in groups for batch in file.iter_batches(8 if prefixed else 65_536, [group])), path)
    return parquet.ParquetFile(source).iter_batches(batch_size=256)


def _arrow(source: Any, path: Path) -> Iterable[Any]:
    def batches() -> Iterable[Any]:
        source.seek(0)
        if source.read_at(6, 0) != b"ARROW1":
            return pyarrow.ipc.open_stream(source)  # as `datasets` writes it
        file = pyarrow.ipc.open_file(source)
        return map(file.get_batch, range(file.num_record_batches))

    # pyarrow does not tell a compressed buffer's size. The format has it in the 8 aligned bytes before the frame.
    content = memoryview(source.read_buffer())
    frames = (frame.start() for frame in _ZSTD_OR_LZ4.finditer(content) if frame.start() % 8 == 0)
    sizes = (int.from_bytes(content[start - 8 : start], "little") for start in frames)
    limits.FILE_BYTES.check(sum(size for size in sizes if size < 2**40), path)  # a greater one is data that matched
    _measure(batches(), path)
    return batches()


def _leaves(array: Any) -> Iterator[Any]:
    """Yields the arrays of plain values inside lists and records."""
    if types.is_struct(array.type):
        for field in array.flatten():
            yield from _leaves(field)
    elif types.is_nested(array.type) and hasattr(array, "values"):
        yield from _leaves(array.values if types.is_map(array.type) else array.flatten())
    else:
        yield array


def _measure(batches: Iterable[Any], path: Path) -> None:
    rows = cells = size = 0
    for batch in batches:
        rows += len(batch)
        limits.FILE_ROWS.check(rows, path)
        for leaf in (leaf for column in batch.columns for leaf in _leaves(column)):
            cells += len(leaf)
            limits.FILE_CELLS.check(cells, path)
            values = leaf.dictionary if types.is_dictionary(leaf.type) else leaf
            if values.type not in _LENGTHS:
                size += leaf.nbytes
                continue
            lengths = _LENGTHS[values.type](values)
            lengths = lengths if values is leaf else lengths.take(leaf.indices)
            limits.ROW_CHARACTERS.check(compute.max(lengths).as_py() or 0, path)
            size += compute.sum(lengths).as_py() or 0
        limits.FILE_BYTES.check(size, path)
