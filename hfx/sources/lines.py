"""Cut a stream of bytes into blocks of whole lines or records."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from hfx.sources.inflate import ARCHIVE_ERRORS

MAX_LINE_BYTES = 256 << 20
_TAIL_BYTES = 64 << 10

ReadInto = Callable[[memoryview], int]


class BrokenFileError(Exception):
    """Reading cannot go on. Without a `line`, the fault lies after the last block."""

    def __init__(self, reason: str, line: int | None = None, further: int = 0) -> None:
        self.reason, self.line, self.further = reason, line, further


def after_last(view: memoryview, ending: bytes = b"\n") -> int:
    for stop in range(len(view), 0, -_TAIL_BYTES):
        start = max(0, stop - _TAIL_BYTES)
        if found := bytes(view[start:stop]).rfind(ending) + 1:
            return start + found
    return 0


def whole_lines(
    carried: bytes, read: ReadInto, size: int, end_of: Callable[[memoryview], int] = after_last
) -> Iterator[memoryview]:
    """Blocks of about `size` bytes. `end_of` tells where the last whole line in a view ends."""
    while True:
        # Arrow's pool hands back used memory, which is neither cleared nor faulted in again.
        capacity = min(max(size, 2 * len(carried)), MAX_LINE_BYTES + 2)
        view = memoryview(pa.allocate_buffer(capacity)).cast("B")
        view[: len(carried)] = carried
        filled = _fill(read, view, len(carried))
        if filled < capacity:
            if filled:
                yield view[:filled]
            return
        end = end_of(view)
        if not end and filled > MAX_LINE_BYTES:
            raise BrokenFileError(f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MB")
        carried = bytes(view[end:])
        if end:
            yield view[:end]


def read_up_to(read: ReadInto, count: int) -> bytes:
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
