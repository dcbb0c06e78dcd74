"""The header of a stored page, and the check of its content."""

import re
from typing import NamedTuple

try:
    from isal.isal_zlib import crc32 as crc32
except ImportError:  # It has no wheel for this processor.
    from zlib import crc32 as crc32

DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3

_VARINT = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
# Type, both sizes and perhaps a checksum. Then a struct that depends on the type, and begins with
# the number of values and, but for version 2, their encoding.
_HEADER = re.compile(
    rb"\x15%b\x15%b\x15%b(?:\x15%b)?[\x1c\x2c\x3c\x4c\x5c]\x15%b\x15%b" % ((_VARINT,) * 6)
)
_SMALL = {bytes([2 * number]): number for number in range(64)}


class DamageError(ValueError):
    """Bytes that cannot be what was written. The caller knows whose they are."""


class StoredPage(NamedTuple):
    """A page as it lies in a file."""

    kind: int
    # With nulls and empty lists.
    values: int
    # Of the values. Not known for a page of version 2.
    encoding: int | None
    raw_size: int
    # Still compressed.
    body: memoryview


def checked_page(data: bytes | memoryview) -> StoredPage:
    """`data` is exactly one page. Raises DamageError if it has a checksum, and that is wrong."""
    kind, raw_size, size, crc, values, encoding = _fields(data, 0)
    body = memoryview(data)[len(data) - _number(size) :]
    if crc and _number(crc) & 0xFFFFFFFF != crc32(body):
        raise DamageError("a page does not match its checksum")
    number = _number(kind)
    known = None if number == DATA_PAGE_V2 else _number(encoding)
    return StoredPage(number, _number(values), known, _number(raw_size), body)


def contents_of(data: bytes | memoryview, position: int) -> tuple[int, bool]:
    """For the page that begins at `position`: its values, and whether it may need a dictionary."""
    kind, *_, values, encoding = _fields(data, position)
    return _number(values), kind != b"\0" or encoding != b"\0"  # Version 1, and plain.


def _fields(data: bytes | memoryview, position: int) -> tuple[bytes, ...]:
    if not (match := _HEADER.match(data, position)):
        raise DamageError("a page has no header")
    return match.groups()


def _number(varint: bytes) -> int:
    if (small := _SMALL.get(varint)) is not None:
        return small
    zigzag = 0
    for byte in reversed(varint):
        zigzag = zigzag << 7 | byte & 0x7F
    return (zigzag >> 1) ^ -(zigzag & 1)
