"""Where to cut a column of integers into pages, and how far back the codec should look.

A reader decompresses a whole page for one row, so pages are small. The exception is video with a
still background: no codec looks across pages, so a page holds several frames.
"""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.data.arrow.values import Vector
from hfx.parquet.levels import Unnested

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PAGE_BYTES = 64 << 10  # Smaller pages are faster to read at random, and slower to write.
_PAGE_FRAMES = 8
_VIDEO_PAGE_BYTES = 512 << 10
_SMALLEST_FRAME = 4 << 10
# Below this, zstd finds the previous frame by itself.
_DISTANT_FRAME = 64 << 10
_LARGEST_WINDOW_LOG = 23  # The most that the zstd format asks every reader to support.
_PROBES, _STILL_SHARE = 512, 0.25


class Layout(NamedTuple):
    """The pages of a column."""

    # The first row of each page, and then the number of rows.
    edges: list[int]
    compress: Callable[[bytes], pa.Buffer]


def layout_of(lists: Unnested, indices: Vector, codec: pa.Codec) -> Layout:
    """`indices` are the values as the pages will hold them."""
    sizes, data = lists.lengths * indices.itemsize, indices.view(np.uint8)
    shape, rows = lists.item_shape or (), len(sizes)
    # A row with one or two more axes may be a frame. One with two or more may be a clip.
    if len(shape) in (1, 2) and sizes.min() == sizes.max() and _is_still(data, int(sizes[0])):
        frame = int(sizes[0])
        pages = max(1, rows // max(_PAGE_FRAMES, _VIDEO_PAGE_BYTES // frame))
        return Layout([rows * n // pages for n in range(pages + 1)], _reaching(frame, codec))
    edges, ends = [0], [0, *np.cumsum(sizes).tolist()]
    while (first := edges[-1]) < rows:
        edges.append(max(first + 1, bisect_right(ends, ends[first] + _PAGE_BYTES, first) - 1))
    frame = math.prod(shape) * indices.itemsize
    is_clip = len(shape) >= 2 and _is_still(data, frame)
    return Layout(edges, _reaching(frame, codec) if is_clip else codec.compress)


def _is_still(data: Vector, frame: int) -> bool:
    """Whether much of each `frame` bytes is as it was in the frame before."""
    if not _SMALLEST_FRAME <= frame < 1 << _LARGEST_WINDOW_LOG or len(data) < 2 * frame:
        return False
    starts = np.random.default_rng(0).integers(0, len(data) - frame - 16, _PROBES)
    probes = starts[:, None] + np.arange(16)
    return bool((data[probes] == data[probes + frame]).all(axis=1).mean() >= _STILL_SHARE)


def _reaching(frame: int, codec: pa.Codec) -> Callable[[bytes], pa.Buffer]:
    if frame < _DISTANT_FRAME:
        return lambda raw: codec.compress(raw)
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {
        parameter.compression_level: codec.compression_level,
        parameter.window_log: min(_LARGEST_WINDOW_LOG, frame.bit_length() + 1),
        parameter.enable_long_distance_matching: True,
    }
    return lambda raw: pa.py_buffer(zstd.compress(raw, options=options))
