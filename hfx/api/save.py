"""`hfx.save`."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Protocol, TypeAlias

from datasets import Dataset, IterableDataset

from hfx.api.export import Export
from hfx.api.writing import write
from hfx.common.options import Access, DaskClient, Options, PathLike
from hfx.reader.stored import splits_read
from hfx.sources.columns import column_names
from hfx.sources.memory import memory_source
from hfx.sources.stored import with_origins
from hfx.stores import open_store


class ArrowStream(Protocol):
    """A table of pandas, Polars, DuckDB, pyarrow or any other library that speaks Arrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Data: TypeAlias = Dataset | IterableDataset | ArrowStream | Iterable[Mapping[str, Any]]


def save(
    data: Data | Mapping[str, Data],
    dest: PathLike,
    *,
    split: str | None = None,
    config_name: str = "default",
    columns: Sequence[str] | None = None,
    append: bool = False,
    overwrite: bool = False,
    verify: bool = False,
    max_shard_size: int | str | None = None,
    num_shards: int | Mapping[str, int] | None = None,
    compression: str | None = "zstd",
    compression_level: int | None = None,
    num_proc: int | None = None,
    executor: Executor | DaskClient | None = None,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
    private: bool | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
) -> Export:
    """Write a dataset as Parquet shards and a card, for stock `load_dataset(dest)`.

    Args:
        data: A Dataset or IterableDataset; a table of pandas, Polars, DuckDB or pyarrow; a list
            or generator of dicts; or a dict of any of these by split, such as a DatasetDict. A
            dict replaces its config; anything else replaces one split.
        dest: A local path, an fsspec URL such as "s3://bucket/dir", or "hf://datasets/user/name".
        split: The split that a single dataset becomes. By default its own, or "train".
        config_name: The config to write. Other configs stay.
        columns: The columns to keep, in this order. By default all.
        append: Add the rows to the split, without rewriting its shards.
        overwrite: Go on even if rows or files would be lost that the call does not plainly replace.
        verify: Read the shards back and compare them with `data` before the commit.
        max_shard_size: The most bytes that a shard takes on disk. By default "500MB", with
            smaller shards for mid-sized data.
        num_shards: The number of shards instead, for all splits or by split.
        compression: "zstd", "snappy", "gzip", "brotli", "lz4" or "none". Media is left as it is.
        compression_level: The codec's level. By default 1 for zstd.
        num_proc: The number of cores to use, as threads. By default all.
        executor: A `concurrent.futures.Executor` or Dask `Client` that does the work.
        dry_run: Write nothing, and return the plan with estimated sizes.
        storage_options: Settings for the fsspec file system, such as credentials.
        token: The Hub token. By default the one of `hf auth login`.
        private: A new Hub repository or bucket is private unless this is False.
        revision: The Hub branch, which is created if needed.
        commit_message: The title of the Hub commits.
        create_pr: Open a pull request on the Hub instead of changing the branch.

    Raises:
        HfxError: The input or destination was refused. Readers still get the old data.
    """
    how = max_shard_size, num_shards, compression, compression_level, num_proc, executor
    options = Options(*how, dry_run, verify, overwrite)
    access = Access(storage_options, token, private, revision, commit_message, create_pr)
    source = memory_source(data, config_name, split, append, column_names(columns))
    with splits_read() as read_meanwhile:
        return write(with_origins(source, data, read_meanwhile), open_store(dest, access), options)
