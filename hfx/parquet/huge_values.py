"""The page of one huge string or binary value. pyarrow would copy it four times to write it."""

import sys

import pyarrow as pa

from hfx.common.options import Codec
from hfx.data.arrow.huge import is_huge
from hfx.data.arrow.sizes import is_bytes_type, offsets_of
from hfx.data.spec import MEDIA, Spec, kind
from hfx.parquet import thrift
from hfx.parquet.group import PLAIN, RLE, Page
from hfx.parquet.pages import DATA_PAGE, crc32
from hfx.parquet.thrift import I32, STRUCT, Struct

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_STEP = 1 << 20
_LARGEST = 2**31 - (16 << 20)  # A page's sizes have 31 bits, and noise grows a little.


def huge_page(column: pa.ChunkedArray, spec: Spec, codec: Codec) -> tuple[Page, pa.Array] | None:
    """For one row of text, bytes or media: its first leaf's page, and the row with that emptied."""
    is_media = kind(spec) in MEDIA
    if len(column) != 1 or not (is_media or (is_bytes_type(column.type) and codec.name == "zstd")):
        return None
    row = max(column.chunks, key=len)
    cell, *others = row.flatten() if is_media else [row]
    if cell.null_count:
        return None
    first, end = offsets_of(cell).tolist()  # A scalar would be a copy.
    if not (is_huge(end - first) and end - first < _LARGEST):
        return None
    data = cell.buffers()[2][first:end]
    # The size of the levels, a run of one level that says "not null", and the size of the value.
    start = bytes([2, 0, 0, 0, 2, 1 + is_media]) + len(data).to_bytes(4, "little")
    before, body = (start, data) if is_media else (b"", _compressed(start, data, codec.level))
    raw_size, checksum = len(start) + len(data), crc32(body, crc32(before))
    numbers = DATA_PAGE, raw_size, len(before) + len(body), (checksum ^ 1 << 31) - (1 << 31)
    header = _struct(numbers) | {5: (STRUCT, _struct((1, PLAIN, RLE, RLE)))}
    emptied = {"bytes": b"", "path": others[0][0].as_py()} if is_media else b""
    page = Page(thrift.dump(header) + before, body, raw_size - len(before), 1, 0)
    return page, pa.array([emptied], column.type)


def _struct(numbers: tuple[int, ...]) -> Struct:
    return {field: (I32, number) for field, number in enumerate(numbers, 1)}


def _compressed(start: bytes, data: pa.Buffer, level: int | None) -> pa.Buffer:
    compressor = zstd.ZstdCompressor(1 if level is None else level)
    body = bytearray(compressor.compress(start))
    for at in range(0, len(data), _STEP):
        body += compressor.compress(data[at : at + _STEP])
    body += compressor.flush()
    return pa.py_buffer(body)
