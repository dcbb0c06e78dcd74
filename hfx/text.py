"""Small helpers for names and for text that people read."""

import hashlib
import json
import re
from collections.abc import Iterable
from itertools import islice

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
