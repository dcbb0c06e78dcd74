"""The public functions. They import the rest on first use, so that `import hfx` is quick."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from hfx.export import Export
from hfx.options import Access, Options, PathLike, pick
from hfx.text import printable


def save(
    data: Any,
    dest: PathLike,
    *,
    split: str | None = None,
    config_name: str = "default",
    append: bool = False,
    verify: bool = False,
    max_shard_size: int | str | None = None,
    num_shards: int | Mapping[str, int] | None = None,
    compression: str | None = "zstd",
    compression_level: int | None = None,
    num_proc: int | None = None,
    executor: Any = None,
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
        data: A Dataset, DatasetDict, IterableDataset or IterableDatasetDict. A dict replaces
            its config; a single dataset replaces one split.
        dest: A local path, an fsspec URL such as "s3://bucket/dir", or "hf://datasets/user/name".
        split: The split that a single dataset becomes. By default its own, or "train".
        config_name: The config to write. Other configs stay.
        append: Add the rows to the split, without rewriting its shards.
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
        private: Whether a Hub repository that has to be created is private.
        revision: The Hub branch, which is created if needed.
        commit_message: The title of the Hub commits.
        create_pr: Open a pull request on the Hub instead of changing the branch.

    Raises:
        HfxError: The input or destination was refused. Readers still get the old data.
    """
    options, access = pick(Options, locals()), pick(Access, locals())
    from hfx import pipeline
    from hfx.sources.dataset import dataset_source
    from hfx.targets import open_target

    source = dataset_source(data, config_name, split, append)
    return _announced(pipeline.run(source, open_target(dest, access), options))


def migrate(
    path: PathLike,
    dest: PathLike | None = None,
    *,
    keep_source: bool = False,
    remove_cache: bool = False,
    split: str | None = None,
    config_name: str = "default",
    verify: bool = False,
    max_shard_size: int | str | None = None,
    num_shards: int | Mapping[str, int] | None = None,
    compression: str | None = "zstd",
    compression_level: int | None = None,
    num_proc: int | None = None,
    executor: Any = None,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
    private: bool | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
) -> Export:
    """Convert a `save_to_disk` directory, so that stock `load_dataset` reads it.

    In place, the old files are removed after the new ones were read back and compared with
    them. A directory that is already migrated is a success.

    Args:
        path: The directory, local or remote.
        dest: Where to write instead. The source is then left alone.
        keep_source: Move the old files to the hidden subfolder ".save_to_disk", which
            `load_from_disk` opens, instead of removing them.
        remove_cache: Also remove the "cache-*.arrow" files that `map` and `filter` left.

    The other arguments are those of `hfx.save`.
    """
    options, access = pick(Options, locals()), pick(Access, locals())
    from hfx import migrating
    from hfx.targets import open_target

    if dest is None:
        return _announced(
            migrating.in_place(open_target(path, access), config_name, split, options)
        )
    folder, target = open_target(path, access.for_reading()), open_target(dest, access)
    return _announced(migrating.elsewhere(folder, target, config_name, split, options))


def convert(
    source: PathLike | Sequence[PathLike],
    dest: PathLike,
    *,
    format: str | None = None,
    features: Any = None,
    pattern: str | None = None,
    rows: Literal["episode", "step"] | None = None,
    arrays: str | Sequence[str] | None = None,
    one_to_one: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    split: str | None = None,
    config_name: str | None = None,
    verify: bool = False,
    max_shard_size: int | str | None = None,
    num_shards: int | Mapping[str, int] | None = None,
    compression: str | None = "zstd",
    compression_level: int | None = None,
    num_proc: int | None = None,
    executor: Any = None,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
    private: bool | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
) -> Export:
    """Convert JSON Lines, Parquet or array files. The source is never changed.

    Args:
        source: Files, folders or globs, local or remote.
        dest: Where to write. The splits that the source gives are replaced; others stay.
        format: "json", "parquet", "hdf5", "zarr", "safetensors", "npz" or "minari". By default,
            the files' names tell.
        features: The `datasets.Features` to write. By default they come from all rows.
        pattern: Which config and split a file belongs to: "{config}/{split}-*.jsonl.zst".
        rows: For arrays, whether a row is an "episode" or a "step".
        arrays: For arrays of unequal length, globs for those that become the rows.
        one_to_one: Write one shard for each input file, with the input's stem in its name.
        on_error: "skip" keeps bad JSON lines in a rejects file instead of failing.
        split: The split of all files. By default their names tell, or it is "train".
        config_name: The config of all files. By default their names tell, or it is "default".

    The other arguments are those of `hfx.save`.
    """
    options, access = pick(Options, locals()), pick(Access, locals())
    from hfx import pipeline
    from hfx.sources.files import Request, files_source
    from hfx.targets import open_target

    target = open_target(dest, access)
    request = Request(format, features, pattern, split, config_name, rows, arrays)
    found = files_source(source, request, access.for_reading(), target)
    return _announced(pipeline.run(found, target, options))


def load(
    path: PathLike,
    name: str | None = None,
    *,
    split: Any = None,
    streaming: bool = False,
    **kwargs: Any,
) -> Any:
    """Load an export through stock `load_dataset`, and return what that returns.

    Unlike stock, it takes "s3://" folders and restores empty splits, rejected split names and
    splits with features of their own. `kwargs` go to `load_dataset`.
    """
    from hfx import loading
    from hfx.targets import open_target

    access = pick(Access, kwargs)
    kwargs = {key: given for key, given in kwargs.items() if key != "storage_options"}
    return loading.load(open_target(path, access), name, split, streaming, kwargs)


def verify(
    path: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> Export:
    """Check every shard's size and checksum, and the card, against the manifest.

    Raises:
        HfxError: Something differs. The message names each file.
    """
    from hfx import checking
    from hfx.targets import open_target

    return _announced(checking.check(open_target(path, Access(storage_options, token))))


def _announced(export: Export) -> Export:
    for warning in export.warnings:
        warnings.warn(printable(warning), UserWarning, stacklevel=3)
    return export
