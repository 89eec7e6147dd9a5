"""Turns values into JSON and back, so that only plain data crosses between a program and its tests.

A subclass of a plain type crosses as its base value, without its methods. Decoding never runs the sender's code.
"""

import builtins
import sys
from array import array
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath
from typing import Any

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
_VIEWS = {type({}.keys()): "keys", type({}.values()): "values", type({}.items()): "items"}
_TYPES: dict[str, type] = {
    name: kind
    for name, kind in vars(builtins).items()
    if isinstance(kind, type)
    and (issubclass(kind, Exception) or kind in (bool, int, float, complex, str, bytes, list, tuple, set, dict))
}


def _numpy(dtype: str, items: Any, shape: list[int] | None) -> Any:
    import numpy

    values = numpy.array(items, dtype=str(dtype))
    return values[()] if shape is None else values.reshape(shape)


# For each tag, the type, how to take it apart, and how to build it again.
_RECORDS: dict[str, tuple[type, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "int": (int, lambda value: [hex(value)], lambda digits: int(digits, 16)),
    "complex": (complex, lambda value: [value.real, value.imag], complex),
    "bytes": (bytes, lambda value: [value.hex()], bytes.fromhex),
    "bytearray": (bytearray, lambda value: [value.hex()], bytearray.fromhex),
    "range": (range, lambda value: [value.start, value.stop, value.step], range),
    "slice": (slice, lambda value: [value.start, value.stop, value.step], slice),
    "array": (array, lambda value: [value.typecode, value.tolist()], array),
    "Fraction": (Fraction, lambda value: [value.numerator, value.denominator], Fraction),
    "Decimal": (Decimal, lambda value: [str(value)], Decimal),
    "Path": (PosixPath, lambda value: [str(value)], PosixPath),
    "datetime": (datetime, lambda value: [value.isoformat()], datetime.fromisoformat),
    "date": (date, lambda value: [value.isoformat()], date.fromisoformat),
    "time": (time, lambda value: [value.isoformat()], time.fromisoformat),
    "timedelta": (timedelta, lambda value: [value.days, value.seconds, value.microseconds], timedelta),
}
_COPIED = {str, float, dict, type, *_COLLECTIONS.values(), *_VIEWS, *(kind for kind, _, _ in _RECORDS.values())}
_BUILDERS: dict[str, Callable[..., Any]] = {
    **{tag: build for tag, (_, _, build) in _RECORDS.items()},
    **_COLLECTIONS,
    **{tag: lambda pairs, kind=kind: kind(dict(pairs)) for tag, kind in _MAPPINGS.items()},
    "namedtuple": lambda fields, items: namedtuple("Record", fields, rename=True)(*items),
    "keys": lambda items: dict.fromkeys(items).keys(),
    "values": lambda items: dict(enumerate(items)).values(),
    "items": lambda items: dict(items).items(),
    "numpy": _numpy,
    "type": _TYPES.__getitem__,
}


def encode(value: Any, refer: Callable[[Any], Any]) -> Any:
    """Encodes a value for JSON, as itself, a list, or `{tag: parts}`. `refer` encodes whatever is not plain data."""
    kind = type(value)
    if value is None or kind in (bool, float, str) or (kind is int and value.bit_length() < 64):
        return value
    if issubclass(kind, list):
        return [encode(item, refer) for item in list.__iter__(value)]
    if type(kind) is type and _COPIED.isdisjoint(kind.__mro__) and "numpy" not in sys.modules:  # such as a function
        return refer(value)
    if kind is dict and not value:  # the keywords of nearly every call
        return {"dict": [[]]}
    if (record := _to_record(value, kind)) is not None:
        return {record[0]: encode(record[1], refer)}
    if issubclass(kind, str):
        return str.__str__(value)
    if issubclass(kind, float):
        return float.__float__(value)
    return refer(value)


def _to_record(value: Any, kind: type) -> tuple[str, list[Any]] | None:
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", [list(value._fields), list(value)]
    for tag, base in _COLLECTIONS.items():
        if issubclass(kind, base):
            return tag, [list(base.__iter__(value))]
    for tag, base in _MAPPINGS.items():
        if issubclass(kind, base):
            return tag, [[list(pair) for pair in base.items(value)]]
    for tag, (base, parts, _) in _RECORDS.items():
        if issubclass(kind, base):
            return tag, parts(value)
    if kind in _VIEWS:
        return _VIEWS[kind], [list(value)]
    if kind is type and value in _TYPES.values():
        return "type", [value.__name__]
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(kind, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcU":
        return "numpy", [
            value.dtype.str,
            value.tolist(),
            list(value.shape) if isinstance(value, numpy.ndarray) else None,
        ]
    return None


def decode(data: Any, resolve: Callable[[str, list[Any]], Any]) -> Any:
    """Rebuilds a value from the output of `encode`. `resolve` builds what `refer` encoded."""
    if type(data) is list:
        return [decode(item, resolve) if type(item) in (list, dict) else item for item in data]
    if type(data) is not dict:
        return data
    ((tag, parts),) = data.items()
    parts = decode(list(parts), resolve)
    return _BUILDERS[tag](*parts) if tag in _BUILDERS else resolve(tag, parts)
