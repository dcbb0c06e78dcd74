"""Small helpers for names and for text that people read."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from itertools import islice

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on, or could not encode."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], most: int = 8) -> str:
    rest = iter(names)
    shown = ", ".join(islice(rest, most))
    more = sum(1 for _ in rest)
    return f"{shown} and {more:,} more" if more else shown


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `part_2` before `part_10`."""
    pieces = re.split("([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def fingerprint(*values: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.blake2b(json.dumps(values).encode(), digest_size=12).hexdigest()


def shortened(rows: Sequence[list[str]], most: int = 40) -> list[list[str]]:
    more = [[f"and {len(rows) - most:,} more", *[""] * (len(rows[0]) - 1)]] if rows[most:] else []
    return [*rows[:most], *more]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented columns: the first to the left, the others to the right."""
    grid = Table.grid("", *(Column(justify="right") for _ in rows[0][1:]), padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell).replace("\n", "\\n")) for cell in row))
    lines = Console(width=1 << 20).render_lines(grid, pad=False)
    return ["  " + "".join(piece.text for piece in line).rstrip() for line in lines]
