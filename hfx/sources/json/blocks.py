"""Cut a file, however it was saved, into blocks of UTF-8 with one record on each line."""

import codecs
import json
import re
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from hfx.sources.inflate import inflated
from hfx.sources.json.documents import Found, Scanner, spans_lines
from hfx.sources.lines import BrokenFileError, ReadInto, read_up_to, whole_lines
from hfx.stores.base import File

TEXT_COLUMN = "text"
_HEAD_BYTES = 64 << 10


class Block(NamedTuple):
    """Whole lines of UTF-8."""

    data: memoryview
    # The bytes of the stored file that it took.
    weight: int = 0
    # Where each record began, in a file that does not have one record to a line.
    lines: list[int] | None = None


def blocks(
    file: File, size: int, field: str | None = None, text_column: str = TEXT_COLUMN
) -> Generator[Block]:
    """The records are under the key `field`, if given. Bare strings go into `text_column`."""
    with inflated(file, max(16 << 10, size // 64)) as (stream, raw):
        used = 0
        for block in _cut(stream, size, field, text_column):
            yield block._replace(weight=raw.used - used)
            used = raw.used


def _cut(stream: Any, size: int, field: str | None, text_column: str) -> Iterator[Block]:
    read: ReadInto = stream.readinto
    head = read_up_to(read, _HEAD_BYTES)
    if (encoding := json.detect_encoding(head[:4])) == "utf-8-sig":
        head = head.removeprefix(codecs.BOM_UTF8)
    elif encoding != "utf-8" and head.strip(b"\0"):
        read = _reader(_as_utf8(_chunks(head, read), encoding))
        head = read_up_to(read, _HEAD_BYTES)
    if b"\n" not in head and re.search(rb"\}\r+\{", head):  # Line ends of the classic Mac OS.
        read = _reader(chunk.replace(b"\r", b"\n") for chunk in _chunks(head, read))
        head = read_up_to(read, _HEAD_BYTES)
    has_more = len(head) >= _HEAD_BYTES - len(codecs.BOM_UTF8)
    if field is not None or spans_lines(head, has_more):
        return _documents(Scanner(_chunks(head, read), text_column).records(field), size)
    return map(Block, whole_lines(head, read, size))


def _documents(found: Iterator[Found], size: int) -> Iterator[Block]:
    records: list[bytes] = []
    lines: list[int] = []
    held = 0
    for line, text in found:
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
    while chunk := read_up_to(read, 4 * _HEAD_BYTES):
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
