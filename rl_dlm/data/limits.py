"""The limits on the size of data. Readers check them before they build rows, which take far more memory than a file."""

from typing import NamedTuple

from rl_dlm.errors import UserError


class Limit(NamedTuple):
    most: int
    unit: str
    fix: str = "Use a part of it, or split it into files and name them by a pattern."

    def error(self, location: object) -> UserError:
        return UserError(f"{location} is over the limit of {self.most:,} {self.unit}. {self.fix}")

    def check(self, count: int, location: object) -> None:
        if count > self.most:
            raise self.error(location)


FILE_BYTES = Limit(1_000_000_000, "bytes, once decompressed")
WORKBOOK_BYTES = Limit(100_000_000, "bytes, once decompressed", "Save its sheet as CSV.")
WORKBOOK_ELEMENTS = Limit(5_000_000, "XML elements", "Save its sheet as CSV.")
FILE_ROWS = Limit(5_000_000, "rows, lines or JSON objects")
FILE_CELLS = Limit(50_000_000, "cells, list items or separators")
ROW_CHARACTERS = Limit(4_000_000, "characters in a row", "Shorten or remove that row.")
SPLIT_ROWS = Limit(2_000_000, "rows", "Take a slice, such as split: 'train[:100000]'.")
