"""INT96, the timestamps of Spark and Hive. They reach further than Arrow's 64 bits.

pyarrow reads them as nanoseconds, and lets a date such as 9999-12-31 wrap around without a word.
"""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.errors import HfxError
from hfx.common.text import listed


def is_leaf(metadata: pq.FileMetaData, leaf: int) -> bool:
    return bool(metadata.schema.column(leaf).physical_type == "INT96")


def exact_unit(stream: Any, metadata: pq.FileMetaData, group: int, leaves: Iterable[int]) -> str:
    """The unit in which these leaves of a row group keep their values."""
    if not (leaves := list(leaves)):
        return "ns"

    def read(unit: str) -> pa.Table:
        reader = pq.ParquetReader()
        reader.open(stream, metadata=metadata, coerce_int96_timestamp_unit=unit)
        return reader.read_row_group(group, leaves, use_threads=False)

    fine, coarse = read("ns"), read("us")
    try:
        coarse.cast(fine.schema)
    except pa.ArrowInvalid:
        if not coarse.cast(fine.schema, safe=False).equals(fine):  # Both wrap around alike.
            raise HfxError(
                f"The INT96 timestamps in {listed(fine.column_names)} have both nanoseconds and "
                "dates before 1678 or after 2261. No type of Arrow holds both, so round them first."
            ) from None
        return "us"
    return "ns"
