"""Remote calls between the process that runs the tests and the one that runs the program.

Plain values are copied. Any other object stays where it is, and the other side holds a `Remote` for it. A Remote never
equals a plain value, and is never asked how it compares with one, so it cannot stand in for an answer.
"""

import json
import operator
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from .values import decode, encode

_to_json = json.JSONEncoder(separators=(",", ":")).encode
_ARITHMETIC = ("add", "sub", "mul", "truediv", "matmul", "neg")
_ORDERINGS = ("lt", "le", "gt", "ge")
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_ARITHMETIC, *_ORDERINGS, "eq", "call", "getitem", "setitem")},
    **{each.__name__: each for each in (getattr, setattr, iter, next, len, bool, str, repr, hash, isinstance)},
}


class Link:
    """One end of the connection. It serves the other end's requests while it waits for a reply."""

    def __init__(self, reader: int, writer: int, limit: int) -> None:
        self._reader, self._writer, self._limit = open(reader, "rb"), open(writer, "wb"), limit  # noqa: SIM115
        self._local_objects: dict[int, Any] = {}
        self._proxies: dict[int, Any] = {}

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Runs an operation that the other end requested, and returns its result."""
        raise NotImplementedError

    def abort(self, reason: str) -> NoReturn:
        """Exits this process after a failure. An exception would not do, since tests can catch it."""
        raise NotImplementedError

    def send(self, message: list[Any]) -> None:
        line = _to_json(message).encode()
        try:
            self._writer.write(line + b"\n")
            self._writer.flush()
        except OSError:
            self.abort("the program ended early")

    def receive(self) -> list[Any]:
        line = self._reader.readline(self._limit)
        if not line.endswith(b"\n"):
            self.abort("a value is over the output limit" if len(line) == self._limit else "the program ended early")
        try:
            kind, first, second, third = decode(json.loads(line.decode()), self._resolve)
        except Exception:
            self.abort("the program sent something that is not a value")
        return [kind, first, second, third]

    def request(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self.send(["request", operation, self._encode(list(arguments)), self._encode(keywords)])
        while (message := self.receive())[0] == "request":
            self.serve(*message[1:])
        kind, result, changes, _ = message
        try:
            given = [*arguments, *keywords.values()]
            for index, value in changes:
                _overwrite(given[index], value)
            if kind == "return":
                return result
            error = _rebuild_error(*result)
        except Exception:
            self.abort("the program sent something that is not a reply")
        if isinstance(error, StopIteration) and operation != "next":  # it would end a loop of tests as if all were done
            self.abort("the program raised StopIteration")
        raise error

    def serve(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> None:
        given = [*arguments, *keywords.values()]
        before = {index: self._encode(value) for index, value in enumerate(given) if isinstance(value, _MUTABLE)}
        try:
            reply = ["return", self._encode(self.perform(operation, arguments, keywords))]
        except Exception as error:
            reply = ["raise", [self._encode(type(error)), str(error.args[0]) if len(error.args) == 1 else str(error)]]
        after = {index: self._encode(given[index]) for index in before}
        self.send([*reply, [[index, value] for index, value in after.items() if value != before[index]], None])

    def _encode(self, value: Any) -> Any:
        return encode(value, self._refer)

    def _refer(self, value: Any) -> Any:
        if type(value) is Remote:
            return {"yours": [value._handle]}
        if _equals_anything(value):
            raise TypeError("an object that equals everything is not a value")
        self._local_objects[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = next(base for base in value.__bases__ if issubclass(base, Exception))
            return {"error": [id(value), value.__name__, self._encode(base)]}
        return {"mine": [id(value)]}

    def _resolve(self, tag: str, parts: list[Any]) -> Any:
        handle = parts[0]
        if type(handle) is not int:
            raise TypeError
        if tag == "yours":
            return self._local_objects[handle]
        if handle not in self._proxies:
            if tag == "error" and not (type(parts[2]) is type and issubclass(parts[2], Exception)):
                raise TypeError
            self._proxies[handle] = type(parts[1], (parts[2],), {}) if tag == "error" else Remote(self, handle)
        return self._proxies[handle]


_MUTABLE = (list, bytearray, deque, dict, set)


def _overwrite(argument: Any, value: Any) -> None:
    """Copies a remote function's changes to a mutable argument into the caller's object."""
    if not isinstance(argument, _MUTABLE) or not isinstance(value, _MUTABLE):
        raise TypeError
    target: Any = argument
    target.clear()
    (target.update if isinstance(argument, dict | set) else target.extend)(value)


def _rebuild_error(kind: Any, message: Any) -> Exception:
    if type(kind) is not type or not issubclass(kind, Exception) or type(message) is not str:
        raise TypeError
    return kind.__new__(kind, message)


def _equals_anything(value: Any) -> bool:
    try:
        return (value == object()) is True
    except Exception:
        return False


class Remote:
    """A proxy for an object of the other process: a function, a class, an iterator, a match, an instance."""

    __slots__ = ("_handle", "_link")
    _handle: int
    _link: Link

    def __init__(self, link: Link, handle: int) -> None:
        object.__setattr__(self, "_link", link)
        object.__setattr__(self, "_handle", handle)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__", "__dict__"):
            raise AttributeError(name)  # libraries probe for hooks such as __array_ufunc__
        return self._link.request("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Remote and self._link.request("eq", self, other) is True)

    def __hash__(self) -> int:
        return self._link.request("hash", self)

    def __instancecheck__(self, instance: Any) -> bool:
        return type(instance) is Remote and self._link.request("isinstance", instance, self) is True


def _forward(operation: str) -> Callable[..., Any]:
    def method(self: Remote, /, *arguments: Any, **keywords: Any) -> Any:
        if operation in _ORDERINGS and type(arguments[0]) is not Remote:
            return NotImplemented
        result = self._link.request(operation, self, *arguments, **keywords)
        # `vector * 2` is another object. An object whose distance from 1.5 is a number claims to be one.
        return NotImplemented if operation in _ARITHMETIC and type(result) is not Remote else result

    return method


for _operation in OPERATIONS.keys() - {"getattr", "eq", "hash", "isinstance"}:
    setattr(Remote, f"__{_operation}__", _forward(_operation))
