"""`hfx.files`: the shards of an export, for other readers of Parquet."""

from collections.abc import Mapping
from typing import Any

from datasets import NamedSplit

from hfx.api.load_from_disk import find_splits
from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.reader.opening import named


def files(
    path: PathLike,
    name: str | None = None,
    *,
    split: str | NamedSplit | None = None,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> list[str]:
    """The paths or URLs of the shards, in row order, for Polars, DuckDB, Spark and the like.

    Without `split`, those of all splits of the config, one split after the other. The arguments
    are those of `hfx.load_from_disk`.
    """
    splits = find_splits(path, name, Access(storage_options, token, revision=revision))
    found = []
    for each in splits.values() if split is None else [named(splits, split)]:
        if each.files is None:
            raise HfxError("A save_to_disk directory holds no Parquet. Run `hfx migrate` first.")
        found += each.files
    return found
