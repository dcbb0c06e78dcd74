"""Read a file of text, however it is compressed or encoded, as blocks of whole lines."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from hfx.common.errors import BadLineError, HfxError
from hfx.common.threads import Item, Result
from hfx.data import compat
from hfx.data.reshape import Integers
from hfx.data.schema import Schema
from hfx.sources.base import Batch, Part, ReadContext
from hfx.sources.formats import Input
from hfx.sources.media import MediaFiles
from hfx.stores.base import File

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

try:
    from isal import igzip, isal_zlib

    _GzipFile: Any = igzip.IGzipFile
    _GzipError: Any = isal_zlib.error
except ImportError:  # No build for this processor.
    _GzipFile, _GzipError = gzip.GzipFile, zlib.error

COMPRESSED = r"\.(gz|gzip|zst|zstd|bz2|xz)"
ARCHIVE_ERRORS = (EOFError, OSError, zlib.error, _GzipError, lzma.LZMAError, zstd.ZstdError)
MAX_LINE_BYTES = 256 << 20
NOT_UTF8 = "it is not UTF-8. Name its encoding, as in encoding='cp1252' (--encoding cp1252)"
# The longer come first, since one mark of UTF-32 begins with that of UTF-16.
_MARKS = {
    "\ufeff".encode(e): e for e in ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")
}
# Each line takes memory of its own, so a block of very short ones is cut to this size.
_SHORT_LINE_BYTES, _SHORT_BLOCK_BYTES = 16, 512 << 10
_LARGEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_TAIL_BYTES, _CACHED_BYTES = 64 << 10, 256 << 10

ReadInto = Callable[[memoryview], int]


class BrokenFileError(Exception):
    """Reading cannot go on. Without a `line`, it lies `further` lines after the last block."""

    def __init__(self, reason: str, line: int | None = None, further: int = 0) -> None:
        self.reason, self.line, self.further = reason, line, further


class LongLineError(BrokenFileError):
    """A record is too long to hold."""

    def __init__(self, line: int | None = None) -> None:
        super().__init__(f"the record is longer than the limit of {MAX_LINE_BYTES >> 20} MB", line)


class Record(NamedTuple):
    """The text of one row, and why it makes none, if so."""

    # Counted from zero, within its block.
    line: int
    text: bytes
    fault: str = ""
    # Its first byte, where records may share a line.
    start: int = 0


class LinesPart(Part):
    """One file of a text format, which a subclass parses."""

    def __init__(self, each: Input, schema: Schema | None, options: dict[str, Any]) -> None:
        """`options` are those of `Request.read_options`."""
        self.file, self.schema, self.encoding = each.file, schema, options.get("encoding")
        self.name, self.files, self.weight = each.name, [self.file], self.file.info.size
        if self.file.identity and not (schema and schema.has_media):
            self.identity = f"{self.file.identity} {options}"

    @abstractmethod
    def parse(self, text: "Text", context: ReadContext) -> Iterator[Batch]: ...

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        media = MediaFiles.beside(self.file)
        with self.open(context) as text:
            yield from media.embedded(self.parse(text, context), self.schema or Schema({}), context)
            yield Batch(pa.table({}), text.weight(), content=text.digest.hexdigest())

    @contextmanager
    def open(self, context: ReadContext | None = None) -> Iterator["Text"]:
        context = context or ReadContext(Schema({}), batch_bytes=1 << 20)
        with inflated(self.file, max(16 << 10, context.batch_bytes // 64)) as (stream, raw):
            text = Text(self, context, stream, raw)
            try:
                text.decode(self.encoding)
                yield text
            except BrokenFileError as error:
                line = error.line or text.line + error.further
                raise HfxError(f"{self.file}, line {line}: {error.reason}.") from None


class Text:
    """An open file, which is read once from its start, as UTF-8."""

    def __init__(
        self, part: LinesPart, context: ReadContext, stream: Any, raw: "CountingReader"
    ) -> None:
        self.file, self.name, self._context = part.file, part.name, context
        # The number of the next line, which the parser keeps.
        self.line = 1
        self.digest = xxhash.xxh3_128()
        self._stream, self._raw, self._weighed = stream, raw, 0
        self._read: ReadInto = self._read_inflated
        # What was peeked at, and comes before all else.
        self._ahead = memoryview(b"")
        # Set with the last block, unless that is a full one.
        self.is_at_end = False

    def decode(self, encoding: str | None) -> None:
        """A byte order mark decides by itself."""
        head = self.peek(4)
        if mark := next(filter(head.startswith, _MARKS), None):
            encoding = _MARKS[mark]
            self.skip(len(mark))
        elif not encoding and b"\0" in head:  # Which could pass for UTF-8.
            cure = "Name its encoding, as in encoding='utf-16-le' (--encoding utf-16-le)"
            raise BrokenFileError(f"it is UTF-16, or no text at all. {cure}")
        if encoding not in (None, "utf-8"):
            self.go_on_with(map(str.encode, codecs.iterdecode(self.chunks(), encoding)))

    def readinto(self, view: memoryview) -> int:
        if not (count := min(len(view), len(self._ahead))):
            return self._read(view)
        view[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        return count

    def read(self, count: int) -> bytes:
        return _read_up_to(self.readinto, count)

    def peek(self, count: int) -> bytes:
        head = self.read(count)
        self._ahead = memoryview(head + self._ahead)
        return head

    def skip(self, count: int) -> None:
        while count and (skipped := self.read(min(count, _CACHED_BYTES))):
            count -= len(skipped)

    def skip_empty_lines(self, nothing: bytes) -> int:
        """Those ahead that have only these bytes. Returns their size."""
        skipped = 0
        while True:
            head = self.peek(_TAIL_BYTES)
            empty = head[: len(head) - len(head.lstrip(nothing))]
            if not (size := max(empty.rfind(b"\n"), empty.rfind(b"\r")) + 1):
                return skipped
            self.skip(size)
            self.line += empty.count(b"\n") or empty.count(b"\r")
            skipped += size

    def chunks(self) -> Iterator[bytes]:
        """All the rest. Nothing else can be read, until `go_on_with`."""
        rest = iter(partial(_read_up_to, self._read, _CACHED_BYTES), b"")
        return chain([bytes(self._ahead)], rest)

    def go_on_with(self, chunks: Iterator[bytes]) -> None:
        """Read these in place of the rest, from whose `chunks` they are made."""
        self._read, self._ahead = _reader(chunks), memoryview(b"")

    def blocks(self, end_of: Callable[[memoryview], int]) -> Iterator[memoryview]:
        """Of about a batch each. `end_of` tells where the last whole line in a view ends."""
        carried, size = memoryview(b""), self._context.batch_bytes
        while True:
            capacity = min(max(size, 2 * len(carried)), MAX_LINE_BYTES + 2)
            # Arrow's pool hands back used memory, which is neither cleared nor faulted in again.
            # But it would also keep each buffer that a long line has outgrown.
            pool = pa.system_memory_pool() if capacity > size else None
            view = memoryview(pa.allocate_buffer(capacity, pool)).cast("B")
            view[: len(carried)], filled = carried, len(carried)
            del carried
            filled = _fill(self.readinto, view, filled)
            view = yield from _short_blocks(view[:filled], end_of)
            if filled < capacity:
                if view:
                    self.is_at_end = True
                    yield view
                return
            end = end_of(view)
            if not end and len(view) > MAX_LINE_BYTES:
                raise LongLineError
            carried = view[end:]
            if end:
                yield view[:end]

    def map(
        self,
        parse: Callable[[Item], Result],
        blocks: Iterable[Item],
        is_huge: Callable[[Item], bool] = lambda block: False,
    ) -> Iterator[Result]:
        """Parse on idle cores. A fault in reading waits until the lines before it are counted."""
        faults = []

        def until_broken() -> Iterator[Item]:
            try:
                yield from blocks
            except BrokenFileError as error:
                faults.append(error)

        yield from self._context.pool.map(parse, until_broken(), is_huge)
        if faults:
            raise faults[0]

    def weight(self) -> int:
        """The bytes of the stored file that were read since this was last asked."""
        before, self._weighed = self._weighed, self._raw.used
        return self._weighed - before

    def reject(self, line: int, reason: str, text: bytes) -> bytes:
        """A bad line as the rejects file holds it, if such lines are to be skipped."""
        escaped = text.decode(errors="surrogateescape")
        reason = reason if is_utf8(escaped) else NOT_UTF8
        if not self._context.skip_bad_lines:
            cure = " Fix the line, or set bad lines aside with --on-error skip (on_error='skip')."
            cure = "" if reason == NOT_UTF8 else cure
            raise BadLineError(f"{self.file}, line {line}: {reason}.{cure}")
        record = {"file": self.name, "line": line, "error": reason, "text": escaped}
        return json.dumps(record).encode() + b"\n"

    def _read_inflated(self, view: memoryview) -> int:
        count: int = self._stream.readinto(view)
        self.digest.update(view[:count])
        return count


def fitting(
    rows: Any,
    build: Callable[[Any], pa.Table],
    errors: tuple[type[Exception], ...],
    stop_at_bad: bool = False,
) -> tuple[list[pa.Table], dict[int, str]]:
    """Tables of the rows that `build` takes, and by their place, why it refuses the others."""
    tables, misfits, spans = [], dict[int, str](), [(0, len(rows))]
    while spans and not (misfits and stop_at_bad):
        start, stop = spans.pop()
        try:
            tables.append(build(rows[start:stop]))
        except errors as error:
            if stop - start > 1:
                middle = (start + stop) // 2
                spans += [(middle, stop), (start, middle)]
            else:
                misfits[start] = str(error)
    return tables, misfits


def _short_blocks(
    view: memoryview, end_of: Callable[[memoryview], int]
) -> Generator[memoryview, None, memoryview]:
    """Cuts them off while the lines are very short, and returns the rest."""
    size = _SHORT_BLOCK_BYTES
    while len(view) > size:
        sample = np.frombuffer(view, np.uint8)[::1021]
        if np.isin(sample, list(b"\r\n")).mean() * _SHORT_LINE_BYTES < 1:
            break
        if end := end_of(view[:size]):
            yield view[:end]
        view, size = view[end:], _SHORT_BLOCK_BYTES if end else 2 * size
    return view


def _reader(chunks: Iterator[bytes]) -> ReadInto:
    held = memoryview(b"")

    def read(view: memoryview) -> int:
        nonlocal held
        held = held or memoryview(next(filter(None, chunks), b""))
        count = min(len(view), len(held))
        view[:count], held = held[:count], held[count:]
        return count

    return read


def _read_up_to(read: ReadInto, count: int) -> bytes:
    view = memoryview(bytearray(count))
    return bytes(view[: _fill(read, view, 0)])


def _fill(read: ReadInto, view: memoryview, filled: int) -> int:
    try:
        while filled < len(view) and (count := read(view[filled : filled + (1 << 20)])):
            filled += count
    except ARCHIVE_ERRORS as error:
        reason = f"the archive is cut short or corrupt at or after this line ({error})"
        raise BrokenFileError(reason, further=count_of(view[:filled], b"\n")) from None
    except UnicodeError as error:
        further = count_of(view[:filled], b"\n")
        if isinstance(error, UnicodeDecodeError):
            further += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        reason = f"it is cut short, or in another encoding ({error}). Name that with encoding="
        raise BrokenFileError(f"{reason} (--encoding)", further=further) from None
    return filled


def is_utf8(escaped: str) -> bool:
    """Whether the bytes were, that were decoded with "surrogateescape"."""
    return not re.search("[\udc80-\udcff]", escaped)


def places_of(view: memoryview, byte: bytes) -> Integers:
    return np.concatenate([flags.nonzero()[0] + start for start, flags in _flags(view, byte)])


def count_of(view: memoryview, byte: bytes) -> int:
    return sum(int(np.count_nonzero(flags)) for _, flags in _flags(view, byte))


def after_last(view: memoryview, ending: bytes = b"\n") -> int:
    for stop in range(len(view), 0, -_TAIL_BYTES):
        start = max(0, stop - _TAIL_BYTES)
        if found := bytes(view[start:stop]).rfind(ending) + 1:
            return start + found
    return 0


def _flags(view: memoryview, byte: bytes) -> Iterator[tuple[int, npt.NDArray[np.bool_]]]:
    """Where the view has that byte, in steps that stay in the processor's cache."""
    data = np.frombuffer(view, np.uint8)
    for start in range(0, len(data) or 1, _CACHED_BYTES):
        yield start, data[start : start + _CACHED_BYTES] == byte[0]


class CountingReader(io.RawIOBase):
    """Tells how much of a file was used. Reading in small steps keeps that exact."""

    def __init__(self, stream: BinaryIO, step: int) -> None:
        self._stream, self.step = stream, step
        self.used, self.magic = 0, stream.read(8)
        stream.seek(0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(memoryview(buffer)[: self.step])  # type: ignore[attr-defined]
        self.used += count
        return count


@contextmanager
def inflated(file: File, step: int) -> Iterator[tuple[Any, CountingReader]]:
    file.refuse_lfs_pointer()
    with file.open() as stream:
        raw = CountingReader(stream, step)
        if not raw.magic and re.search(f"(?i){COMPRESSED}$", file.name):
            raise HfxError(f"{file} is empty, which no archive is. Download it again.")
        if raw.magic.startswith((b"PK\3\4", b"\4\x22\x4d\x18", b"7z\xbc\xaf", b"PAR1\x15")):
            raise HfxError(
                f"{file} is not what its name says, nor gzip, zstd, bzip2 or xz. Unpack it, or "
                "give it the right suffix."
            )
        with _decoder(raw) as decoded:
            yield compat.direct_reader(decoded), raw


def content_of(file: File, limit: int | None = None) -> str:
    """The digest of any file after decompression, as in `Batch.content`, or of its first bytes."""
    digest, left = xxhash.xxh3_128(), sys.maxsize if limit is None else limit
    with file.open() as stream, _decoder(CountingReader(stream, _TAIL_BYTES)) as decoded:
        try:
            while chunk := _read_up_to(decoded.readinto, min(left, _CACHED_BYTES)):
                digest.update(chunk)
                left -= len(chunk)
        except BrokenFileError as error:
            raise HfxError(f"{file} is cut short or corrupt.") from error
    return digest.hexdigest()


def _decoder(raw: CountingReader) -> Any:
    magic = raw.magic
    if magic.startswith(b"\x1f\x8b"):
        return _GzipFile(fileobj=raw, mode="rb")
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):  # Or a skippable frame.
        return _Streams(raw, lambda: zstd.ZstdDecompressor(options=_LARGEST_WINDOW))
    if re.match(rb"BZh[1-9](1AY&|\x17rE8)", magic):
        return _Streams(raw, bz2.BZ2Decompressor)
    if magic.startswith(b"\xfd7zXZ\0"):
        return _Streams(raw, lzma.LZMADecompressor)
    return raw


class _Streams(io.RawIOBase):
    """Archives one after another.

    `BZ2File` and `LZMAFile` take a damaged one for the end, and `ZstdFile` reads in tiny steps.
    """

    def __init__(self, raw: CountingReader, decompressor: Any) -> None:
        self._raw, self._new = raw, decompressor
        self._current = decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._current.eof:
                packed = self._current.unused_data
                while not (packed := packed.lstrip(b"\0")):  # Padding is allowed between them.
                    if not (packed := self._raw.read(self._raw.step)):
                        return 0
                self._current = self._new()
            elif self._current.needs_input and not (packed := self._raw.read(self._raw.step)):
                raise EOFError("it ends in the middle of its data")
            if data := self._current.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
