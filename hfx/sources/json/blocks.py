"""Cut a file, however it was saved, into blocks of UTF-8 with one record on each line."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from hfx.sources.json.documents import Scanner, spans_lines
from hfx.sources.json.faults import MAX_LINE_BYTES, BrokenFileError
from hfx.sources.json.inflate import ARCHIVE_ERRORS, inflated
from hfx.stores.base import File

_HEAD_BYTES = 64 << 10

ReadInto = Callable[[memoryview], int]


class Block(NamedTuple):
    """Whole lines of UTF-8."""

    data: memoryview
    # The bytes of the stored file that it took.
    weight: int = 0
    # Where each record began, in a file that does not have one record to a line.
    lines: list[int] | None = None


def blocks(file: File, size: int) -> Iterator[Block]:
    with inflated(file, max(16 << 10, size // 64)) as (stream, raw):
        used = 0
        for block in _cut(stream, size):
            yield block._replace(weight=raw.used - used)
            used = raw.used


def _cut(stream: Any, size: int) -> Iterator[Block]:
    read: ReadInto = stream.readinto
    head = _read(read, _HEAD_BYTES)
    if (encoding := json.detect_encoding(head[:4])) == "utf-8-sig":
        head = head.removeprefix(codecs.BOM_UTF8)
    elif encoding != "utf-8" and head.strip(b"\0"):
        read = _reader(_as_utf8(_chunks(head, read), encoding))
        head = _read(read, _HEAD_BYTES)
    if b"\n" not in head and re.search(rb"\}\r+\{", head):  # Line ends of the classic Mac OS.
        read = _reader(chunk.replace(b"\r", b"\n") for chunk in _chunks(head, read))
        head = _read(read, _HEAD_BYTES)
    if spans_lines(head, has_more=len(head) >= _HEAD_BYTES - len(codecs.BOM_UTF8)):
        return _documents(_chunks(head, read), size)
    return _lines(head, read, size)


def _lines(carried: bytes, read: ReadInto, size: int) -> Iterator[Block]:
    while True:
        # Arrow's pool hands back used memory, which is neither cleared nor faulted in again.
        capacity = min(max(size, 2 * len(carried)), MAX_LINE_BYTES + 2)
        view = memoryview(pa.allocate_buffer(capacity)).cast("B")
        view[: len(carried)] = carried
        filled = _fill(read, view, len(carried))
        if filled < capacity:
            if filled:
                yield Block(view[:filled])
            return
        end = _after_last_line(view)
        if not end and filled > MAX_LINE_BYTES:
            raise BrokenFileError(f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MB")
        carried = bytes(view[end:])
        if end:
            yield Block(view[:end])


def _after_last_line(view: memoryview) -> int:
    for stop in range(len(view), 0, -_HEAD_BYTES):
        start = max(0, stop - _HEAD_BYTES)
        if found := bytes(view[start:stop]).rfind(b"\n") + 1:
            return start + found
    return 0


def _documents(chunks: Iterator[bytes], size: int) -> Iterator[Block]:
    records: list[bytes] = []
    lines: list[int] = []
    held = 0
    for line, text in Scanner(chunks).records():
        records.append(text.replace("\n", " ").encode(errors="surrogateescape"))
        lines.append(line)
        if (held := held + len(text)) >= size:
            yield Block(memoryview(b"\n".join(records)), lines=lines)
            records, lines, held = [], [], 0
    if records:
        yield Block(memoryview(b"\n".join(records)), lines=lines)


def _as_utf8(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, encoding, errors="surrogatepass"):
            # Half a character becomes its JSON escape, which the parser reports.
            yield text.encode(errors="backslashreplace")
    except UnicodeDecodeError as error:
        raise BrokenFileError(f"it is cut short or not valid {encoding} ({error.reason})") from None


def _chunks(head: bytes, read: ReadInto) -> Iterator[bytes]:
    yield head
    while chunk := _read(read, 4 * _HEAD_BYTES):
        yield chunk


def _reader(chunks: Iterator[bytes]) -> ReadInto:
    held = memoryview(b"")

    def read(view: memoryview) -> int:
        nonlocal held
        held = held or memoryview(next(filter(None, chunks), b""))
        count = min(len(view), len(held))
        view[:count], held = held[:count], held[count:]
        return count

    return read


def _read(read: ReadInto, count: int) -> bytes:
    view = memoryview(bytearray(count))
    return bytes(view[: _fill(read, view, 0)])


def _fill(read: ReadInto, view: memoryview, filled: int) -> int:
    try:
        while filled < len(view) and (count := read(view[filled : filled + (1 << 20)])):
            filled += count
    except ARCHIVE_ERRORS as error:
        reason = f"the archive is cut short or corrupt at or after this line ({error})"
        raise BrokenFileError(reason, further=bytes(view[:filled]).count(b"\n")) from None
    return filled
