"""How large pyarrow's pages are. A reader decodes a page of each column for one row.

No codec looks across pages, so pages are as small as they can be at a small cost in size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from hfx.parquet import compat

_SMALLEST, _LARGEST = 32 << 10, 256 << 10
_MOST_LOSS = 0.03
_MOST_ROWS = 20_000
# Well above 256 kB: up to there zstd takes other parameters, which overstate what small pages cost.
_SAMPLE_BYTES = 384 << 10
# Below this, trying sizes would take too large a share of the time.
_WORTH_TRYING = 16 * _SAMPLE_BYTES
# What compresses further than this is small anyway.
_BEST_RATIO = 8
# Fixed, so that equal rows give equal pages in every version of a dataset.
_BY_CONTENT = {"min_chunk_size": 64 << 10, "max_chunk_size": 256 << 10}


class Widths(NamedTuple):
    """The bytes in memory of some rows' values."""

    # On average, for the leaf with the widest.
    widest_value: float
    # What a leaf takes of a row, on average.
    leaf_of_row: float

    def settings(self, page_bytes: int) -> dict[str, Any]:
        rows = int(2 * page_bytes / self.leaf_of_row)  # Ends the pages of narrow columns sooner.
        # A page can end only between two batches of values, and each batch takes time. So
        # a batch fills half a page, and the limit allows for half a batch too much.
        batch = max(1, min(4096, int(page_bytes / 2 / self.widest_value)))
        return {
            "data_page_size": page_bytes - min(page_bytes, int(batch * self.widest_value)) // 2,
            "write_batch_size": batch,
            **compat.page_rows_setting(max(1, min(_MOST_ROWS, rows))),
        }


def by_content() -> dict[str, Any]:
    return {"use_content_defined_chunking": _BY_CONTENT, "data_page_size": 4 * _LARGEST}


def by_trial(table: pa.Table, widths: Widths, size_of: Callable[..., int]) -> dict[str, Any]:
    """`size_of(table, **settings)` is what some rows come to when they are encoded."""
    page_bytes, whole = _SMALLEST, table.nbytes
    rows = len(table) * _SAMPLE_BYTES // max(1, whole)
    fills_pages = widths.leaf_of_row * len(table) > _SMALLEST
    if whole >= _WORTH_TRYING and rows > 1 and fills_pages:
        sample = table.slice((len(table) - rows) // 2, rows)
        best = size_of(sample, **widths.settings(2 * _SAMPLE_BYTES))
        lost = size_of(sample, **widths.settings(_SMALLEST)) - best
        bearable = _MOST_LOSS * max(best, sample.nbytes / _BEST_RATIO)
        while page_bytes < _LARGEST and lost * _SMALLEST / page_bytes > bearable:
            page_bytes *= 2
    return widths.settings(page_bytes)
