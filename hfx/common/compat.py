"""The private names of executors and Dask, and how the releases of pyarrow differ."""

import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import pyarrow.parquet as pq

from hfx.common.errors import HfxError

_CAN_CAP_ROWS = "max_rows_per_page" in inspect.signature(pq.ParquetWriter).parameters


def page_rows_setting(rows: int) -> dict[str, int]:
    """Without it, the pages of narrow columns are as large as the others, and slower to read."""
    return {"max_rows_per_page": rows} if _CAN_CAP_ROWS else {}


def as_executor(given: Any) -> Any:
    if hasattr(given, "get_executor"):  # A Dask client.
        return given.get_executor(pure=False)
    if not isinstance(given, Executor):
        raise HfxError(f"executor= takes an Executor or a Dask Client, not {type(given).__name__}.")
    return given


def slots(executor: Any) -> int | None:
    """How many tasks the executor runs at once, if it tells."""
    if client := getattr(executor, "_client", None):
        return sum(client.nthreads().values())
    return getattr(executor, "_max_workers", None)


def on_each_worker(executor: Any, function: Callable[[Any], Any], argument: Any) -> list[Any]:
    """Dask can reach every worker. Other executors get as many calls as they have workers."""
    try:
        if (client := getattr(executor, "_client", None)) and client.nthreads():
            return list(client.run(function, argument).values())
        calls = [executor.submit(function, argument) for _ in range(slots(executor) or 1)]
        return [call.result() for call in calls]
    except Exception as error:
        raise HfxError(
            f"The workers cannot run hfx's tasks. Install the same hfx on all of them. ({error!r})"
        ) from error
