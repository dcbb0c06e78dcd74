"""The differences between the releases of pyarrow's Parquet writer."""

import inspect

import pyarrow.parquet as pq

_CAN_CAP_ROWS = "max_rows_per_page" in inspect.signature(pq.ParquetWriter).parameters


def page_rows_setting(rows: int) -> dict[str, int]:
    """Without it, the pages of narrow columns are as large as the others, and slower to read."""
    return {"max_rows_per_page": rows} if _CAN_CAP_ROWS else {}
