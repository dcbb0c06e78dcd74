"""What source files hold besides rows, kept as attachments. It follows only its own rows.

Each call that adds rows leaves a `metadata.json` with an entry for each of its source files, and
an `arrays.npz` with their arrays. docs/episodes.md describes both.
"""

import io
import json
import posixpath
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal
from zipfile import ZipFile, ZipInfo

import numpy as np

from hfx.common.errors import HfxError
from hfx.common.threads import map_io
from hfx.data.reshape import Integers
from hfx.sources.base import Attachment
from hfx.stores.base import File

_ENTRIES, _ARRAYS = "metadata.json", "arrays.npz"

Entry = dict[str, Any]


@dataclass(frozen=True)
class Metadata:
    """What one call kept of its source files."""

    sources: list[Entry]
    # What the columns mean to a reader.
    columns: dict[str, Any] | None = None
    # Whether the rows lie as they did in the sources. None where the export does not say.
    order: Literal["kept", "shuffled", "unknown"] | None = "kept"
    archive: File | None = None

    @classmethod
    def read(cls, attachments: Sequence[File]) -> list["Metadata"]:
        found = iter(map_io(_parse, [file for file in attachments if _name(file) == _ENTRIES]))
        calls = []
        for file in attachments:
            if _name(file) == _ENTRIES:
                calls.append(next(found))
            elif _name(file) == _ARRAYS:
                calls[-1] = replace(calls[-1], archive=file)
        return calls

    def attachments(self, write_arrays: Callable[[Any], None] | None = None) -> list[Attachment]:
        """Without `write_arrays`, the arrays are copied from its archive."""
        content = {name: vars(self)[name] for name in ("sources", "columns", "order")}
        text = json.dumps(content, indent=1).encode()
        found = [Attachment(_ENTRIES, lambda file: file.write(text))]
        if any(source["arrays"] for source in self.sources):
            found.append(Attachment(_ARRAYS, write_arrays or self._copy_arrays))
        return found

    def _copy_arrays(self, file: Any) -> None:
        assert self.archive
        names = [f"{key}.npy" for source in self.sources for key in source["arrays"].values()]
        with self.archive.open() as stream, ZipFile(stream) as old, ZipFile(file, "w") as new:
            for name in names:
                with new.open(ZipInfo(name), "w", force_zip64=True) as member:
                    shutil.copyfileobj(old.open(name), member, 1 << 24)


def row_counts(calls: Sequence[Metadata]) -> list[int]:
    return [source.get("row_count", 0) for call in calls for source in call.sources]


def for_rows(
    attachments: Sequence[File],
    total: int,
    rows: range | Integers | int | None,
    dropped_columns: Collection[str] = (),
    was_converted: bool = True,
) -> list[Attachment]:
    """The attachments that go with some of a split's `total` rows.

    `rows` are their numbers in their new order; or just how many they are; or None for all, in an
    order that is not known. Where their sources cannot be told, nothing goes with them.
    `was_converted` vouches for the order of rows whose metadata does not state it.
    """
    calls = Metadata.read(attachments)
    counts = row_counts(calls)
    orders = {call.order or ("kept" if was_converted else "unknown") for call in calls}
    if rows is None:
        left, orders = counts, orders | {"unknown"}
    elif isinstance(rows, int):
        if counts != [total]:
            return []
        left = [rows]
    else:
        rows = np.asarray(rows, np.int64)
        if counts == [total] or (sum(counts) == total and orders == {"kept"}):
            sources = np.searchsorted(np.cumsum(counts), rows, side="right")
            left = np.bincount(sources, minlength=len(counts)).tolist()
        elif len(np.unique(rows)) == total:
            left = counts
        else:
            return []
        if np.any(np.diff(rows) <= 0):
            orders.add("shuffled")
    order: Any = next((each for each in ("shuffled", "unknown") if each in orders), "kept")
    found, remaining = [], iter(left)
    for call in calls:
        pairs = zip(call.sources, islice(remaining, len(call.sources)), strict=True)
        kept = [
            _without_columns(source, dropped_columns) | {"row_count": count}
            for source, count in pairs
            if count or not source.get("row_count")
        ]
        if kept:
            found += replace(call, sources=kept, order=order).attachments()
    return found


def without_values(attachments: Sequence[Attachment]) -> list[Attachment]:
    """For a call that names its columns: only what says how the rows are laid out."""
    found = []
    for attachment in attachments:
        if attachment.name == _ENTRIES:
            attachment.write_to(text := io.BytesIO())
            call = _from_json(text.getvalue())
            empty: Entry = {"minari": None, "attributes": {}, "attribute_dtypes": {}, "arrays": {}}
            found += replace(call, sources=[each | empty for each in call.sources]).attachments()
    return found


def _without_columns(source: Entry, columns: Collection[str]) -> Entry:
    """A column's array may have attributes, under a path that ends in its name."""
    endings = tuple(f"/{name}" for name in columns)
    return source | {
        key: {path: each for path, each in source[key].items() if not f"/{path}".endswith(endings)}
        for key in ("attributes", "attribute_dtypes")
    }


def _name(file: File) -> str:
    return posixpath.basename(file.name)


def _parse(file: File) -> Metadata:
    try:
        return _from_json(file.head())
    except (ValueError, KeyError) as error:
        file.refuse_lfs_pointer()
        raise HfxError(f"{file} is damaged. Restore it from a copy. ({error})") from error


def _from_json(text: bytes) -> Metadata:
    content = json.loads(text)
    return Metadata(content["sources"], content.get("columns"), content.get("order"))
