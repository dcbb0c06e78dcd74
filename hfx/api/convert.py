"""`hfx.convert`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Literal

from datasets import Features

from hfx.api.export import Export
from hfx.api.writing import write
from hfx.common.options import Access, DaskClient, Options, PathLike
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Source
from hfx.sources.files import files_source
from hfx.sources.formats import Request
from hfx.stores import open_store

_NOTHING_NEW = "There are no new files, so nothing was changed."


def convert(
    source: PathLike | Sequence[PathLike],
    dest: PathLike,
    *,
    format: str | None = None,
    features: Features | Mapping[str, Any] | None = None,
    pattern: str | None = None,
    rows: Literal["episode", "step"] | None = None,
    arrays: str | Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    field: str | None = None,
    json_fields: str | Sequence[str] | None = None,
    encoding: str | None = None,
    csv_options: Mapping[str, Any] | None = None,
    media_root: PathLike | None = None,
    one_to_one: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    split: str | None = None,
    config_name: str | None = None,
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
    """Convert files of records, tables, arrays or media. The source is never changed.

    Args:
        source: Files, folders or globs, local or remote.
        dest: Where to write. The splits that the source gives are replaced; others stay.
        format: "json", "parquet", "hdf5", "zarr", "safetensors", "npz", "minari", "csv", "tsv",
            "text", "arrow", "imagefolder", "audiofolder" or "webdataset". By default, the files'
            names tell.
        features: The `datasets.Features` to write. By default they come from all rows.
        pattern: Which config and split a file belongs to: "{config}/{split}-*.jsonl.zst".
        rows: For arrays, whether a row is an "episode" or a "step".
        arrays: For arrays of unequal length, globs for those that become the rows.
        columns: The columns to keep, in this order. By default all.
        field: For JSON, the key of the one object in a file under which its records are.
        json_fields: For JSON, the fields to keep exactly as they are, such as "meta.extra".
        encoding: For JSON, CSV and text without a byte order mark, such as "cp1252". By default
            UTF-8.
        csv_options: How CSV and TSV are written, by the names of stock's builder: `column_names`,
            `header`, `delimiter`, `quoting`, `skiprows`, `skipfooter`, `na_values`, `decimal` and
            `thousands`. An append takes these, `encoding` and `field` from the split.
        media_root: A folder besides the source's own in which its rows may name media.
        one_to_one: Write one shard for each input file, with the input's stem in its name.
        on_error: "skip" keeps bad lines of JSON, CSV or text in a file on this machine.
        split: The split of all files. By default their names tell, or it is "train".
        config_name: The config of all files. By default their names tell, or it is "default".
        append: Add the files that the destination does not have yet, and skip the others.

    The other arguments are those of `hfx.save`.
    """
    how = max_shard_size, num_shards, compression, compression_level, num_proc, executor
    options = Options(*how, dry_run, verify, overwrite, one_to_one, on_error)
    access = Access(storage_options, token, private, revision, commit_message, create_pr)
    given: dict[str, Any] = {"features": features, "rows": rows, "arrays": arrays}
    given |= {"field": field, "json_fields": json_fields, "media_root": media_root}
    given |= {"encoding": encoding, "csv_options": csv_options}
    request = Request(format, pattern, split, config_name, given, columns)
    store = open_store(dest, access)

    def read(appended_to: Snapshot | None) -> Source:
        asked = replace(request, appended_to=appended_to)
        found = files_source(source, asked, access.for_reading(), store)
        return found if found.splits else replace(found, notes=[*found.notes, _NOTHING_NEW])

    return write(read if append else read(None), store, options)
