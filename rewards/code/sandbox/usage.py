"""Measures the processes and the disk space that a job uses under Landlock, which limits neither."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_BLOCK = 4096  # the least that a file counts for


def _numbered(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]  # noqa: PTH208
    except OSError:  # the process has ended
        return []


def group_members() -> Iterator[int]:
    """Yields the processes in this one's group, which the filter lets none of them leave."""
    group = os.getpgrp()
    for process in _numbered("/proc"):
        try:
            if os.getpgid(process) == group:
                yield process
        except OSError:
            continue


def threads(process: int) -> list[int]:
    return _numbered(f"/proc/{process}/task")


def deleted_bytes(folder: str) -> int:
    """Returns the size of the files on a folder's disk that have no name, but that the group holds open."""
    device, sizes = Path(folder).stat().st_dev, {}
    for thread in (thread for process in group_members() for thread in threads(process)):
        for descriptor in _numbered(f"/proc/{thread}/fd"):
            with suppress(OSError):
                status = Path(f"/proc/{thread}/fd/{descriptor}").stat()
                if status.st_dev == device and not status.st_nlink:
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def fits(folders: list[str], limit: int) -> bool:
    """Tells whether the files in these folders take at most `limit` bytes. A folder that cannot be read does not."""
    pending = list(folders)
    while pending and limit >= 0:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        limit -= max(entry.stat(follow_symlinks=False).st_size, _BLOCK)
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):  # the program has just removed it
            continue
        except OSError:
            return False
    return limit >= 0
