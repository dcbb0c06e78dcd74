"""A saved split as the table that `load_from_disk` would give, had it read old releases right."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets.table import InMemoryTable, MemoryMappedTable, concat_tables
from filelock import FileLock

from hfx.common.errors import explained
from hfx.common.progress import log
from hfx.common.text import fingerprint, size
from hfx.data.schema import Schema
from hfx.reader.splits import cache_folder, version_of
from hfx.sources.saved import arrow_files
from hfx.sources.saved.directory import SavedSplit
from hfx.stores.base import File, OnDisk
from hfx.stores.local import LocalStore


def tables_of(split: SavedSplit, schema: Schema) -> tuple[Any, Any | None]:
    """Its rows, and the indices that choose among them."""
    if not split.data:
        return InMemoryTable(pa.Table.from_batches([], schema.features.arrow_schema)), None
    if not isinstance(split.state.folder, OnDisk):
        split = _downloaded(split)
    arrow_files.parts_of(split.data, split.indices, schema)  # Refuses damaged files.
    indices = _mapped(split.indices) if split.indices else None
    return _mapped(split.data).cast(schema.features.arrow_schema), indices


def fingerprint_of(split: SavedSplit) -> str:
    """The saved one, under which `map` has cached, unless stock reads other rows than hfx."""
    saved = split.content.get("_fingerprint")
    if isinstance(saved, str) and not split.indices:
        return saved
    return fingerprint([version_of(file) for file in split.files])


def _mapped(files: list[File]) -> Any:
    return concat_tables([MemoryMappedTable.from_file(file.local_path) for file in files])


def _downloaded(split: SavedSplit) -> SavedSplit:
    """An Arrow stream has no index, so its rows cannot be read on demand."""
    files = [*split.data, *split.indices]
    folder = cache_folder(fingerprint([version_of(file) for file in files]))
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "downloading.lock"):
            copies = [_copy(file, folder / f"data-{n:05d}.arrow") for n, file in enumerate(files)]
    return replace(split, data=copies[: len(split.data)], indices=copies[len(split.data) :])


def _copy(file: File, path: Path) -> File:
    if not path.exists():
        log.warning(
            "Downloading %s (%s) to %s. After `hfx migrate`, rows are read on demand instead.",
            *(file, size(file.info.size), path),
        )
        arrow_files.fetched(file, partial := path.with_suffix(".partial"))
        partial.replace(path)
    return File(LocalStore(path.parent), path.name, file.info)
