"""Open a file of text, however it is compressed, as blocks of whole lines or records."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from hfx.common.errors import BadLineError, HfxError
from hfx.data import compat
from hfx.data.reshape import Integers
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
_LARGEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


class CountingReader(io.RawIOBase):
    """Tells how much of a file was used. Reading in small steps keeps that exact."""

    def __init__(self, stream: BinaryIO, step: int) -> None:
        self._stream, self.step = stream, step
        self.used = 0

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
        magic = stream.read(8)
        stream.seek(0)
        raw = CountingReader(stream, step)
        if not magic and re.search(f"(?i){COMPRESSED}$", file.name):
            raise HfxError(f"{file} is empty, which no archive is. Download it again.")
        if magic.startswith((b"PK\3\4", b"\4\x22\x4d\x18", b"7z\xbc\xaf", b"PAR1\x15")):
            raise HfxError(
                f"{file} is not what its name says, nor gzip, zstd, bzip2 or xz. Unpack it, or "
                "give it the right suffix."
            )
        with _decoder(magic, raw) as decoded:
            yield compat.direct_reader(decoded), raw


def content_of(file: File) -> str:
    """The digest of any file after decompression, as `Batch.content` gives it."""
    digest, block = xxhash.xxh3_128(), memoryview(bytearray(1 << 20))
    with file.open() as stream:
        magic = stream.read(8)
        stream.seek(0)
        with _decoder(magic, CountingReader(stream, len(block))) as decoded:
            try:
                while count := decoded.readinto(block):
                    digest.update(block[:count])
            except ARCHIVE_ERRORS as error:
                raise HfxError(f"{file} is cut short or corrupt ({error}).") from error
    return digest.hexdigest()


def _decoder(magic: bytes, raw: Any) -> Any:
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


MAX_LINE_BYTES = 256 << 20
AS_UTF8 = "Save it as UTF-8, or convert it: iconv -f ENCODING -t UTF-8"
_TAIL_BYTES = 64 << 10
_CACHED_BYTES = 256 << 10

ReadInto = Callable[[memoryview], int]


class BrokenFileError(Exception):
    """Reading cannot go on. Without a `line`, the fault lies after the last block."""

    def __init__(self, reason: str, line: int | None = None, further: int = 0) -> None:
        self.reason, self.line, self.further = reason, line, further

    def located(self, file: File, next_line: int) -> HfxError:
        return HfxError(f"{file}, line {self.line or next_line + self.further}: {self.reason}.")


def rejected(file: File, name: str, line: int, reason: str, text: bytes, skip: bool) -> bytes:
    """A bad line as the rejects file holds it, if such lines are to be skipped."""
    if not skip:
        raise BadLineError(
            f"{file}, line {line}: {reason}. Fix the line, or set bad lines aside with "
            "--on-error skip (on_error='skip')."
        )
    escaped = text.decode(errors="surrogateescape")
    record = {"file": name, "line": line, "error": reason, "text": escaped}
    return json.dumps(record).encode() + b"\n"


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


def whole_lines(
    head: bytes, read: ReadInto, size: int, end_of: Callable[[memoryview], int] = after_last
) -> Iterator[memoryview]:
    """Blocks of about `size` bytes. `end_of` tells where the last whole line in a view ends."""
    carried = memoryview(head)
    while True:
        capacity = min(max(size, 2 * len(carried)), MAX_LINE_BYTES + 2)
        # Arrow's pool hands back used memory, which is neither cleared nor faulted in again. But
        # it would also keep each buffer that a long line has outgrown.
        pool = pa.system_memory_pool() if capacity > size else None
        view = memoryview(pa.allocate_buffer(capacity, pool)).cast("B")
        view[: len(carried)], filled = carried, len(carried)
        del carried
        filled = _fill(read, view, filled)
        if filled < capacity:
            if filled:
                yield view[:filled]
            return
        end = end_of(view)
        if not end and filled > MAX_LINE_BYTES:
            raise BrokenFileError(f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MB")
        carried = view[end:]
        if end:
            yield view[:end]


def require_single_bytes(head: bytes) -> None:
    """UTF-16 and UTF-32 could pass for UTF-8 with zeros in it."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:4]:
        raise BrokenFileError(f"it is UTF-16, or no text at all. {AS_UTF8}", line=1)


def read_up_to(read: ReadInto, count: int) -> bytes:
    view = memoryview(bytearray(count))
    return bytes(view[: _fill(read, view, 0)])


def _flags(view: memoryview, byte: bytes) -> Iterator[tuple[int, npt.NDArray[np.bool_]]]:
    """Where the view has that byte, in steps that stay in the processor's cache."""
    data = np.frombuffer(view, np.uint8)
    for start in range(0, len(data) or 1, _CACHED_BYTES):
        yield start, data[start : start + _CACHED_BYTES] == byte[0]


def _fill(read: ReadInto, view: memoryview, filled: int) -> int:
    try:
        while filled < len(view) and (count := read(view[filled : filled + (1 << 20)])):
            filled += count
    except ARCHIVE_ERRORS as error:
        reason = f"the archive is cut short or corrupt at or after this line ({error})"
        raise BrokenFileError(reason, further=bytes(view[:filled]).count(b"\n")) from None
    return filled
