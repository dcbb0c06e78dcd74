"""Open a file as the bytes it holds once inflated. Its first bytes tell how, not its name."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from hfx.common.errors import HfxError
from hfx.data import compat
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
