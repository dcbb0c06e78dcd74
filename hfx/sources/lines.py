"""Cut a stream of bytes into blocks of whole lines or records."""

import codecs
import json
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from hfx.common.errors import BadLineError, HfxError
from hfx.data.arrow.reshape import Integers
from hfx.sources.inflate import ARCHIVE_ERRORS
from hfx.stores.base import File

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
