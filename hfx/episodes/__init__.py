"""Read converted episodes back as numpy, in the nesting and dtypes of their source."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.common.text import counted
from hfx.data import compat
from hfx.episodes.reading import EpisodeIndex, WindowReader
from hfx.episodes.values import combined, from_arrow, is_batch, nested, paths_of, restored
from hfx.format.manifest import SplitRecord
from hfx.format.snapshot import Snapshot
from hfx.sources.metadata import Entry, Metadata
from hfx.stores import open_store

__all__ = ["metadata", "nest", "open", "read"]


class Episodes:
    """The episodes of a split, read on demand. Threads and `DataLoader` workers may share it."""

    def __init__(self, index: EpisodeIndex, columns: Sequence[str] | None) -> None:
        self._index, self._reader, self._count = index, WindowReader(index, columns), len(index)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, i: int) -> dict[str, Any]:
        """The i-th episode, as `nest` gives it."""
        return self._reader.read(self._position(i), None)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'episode')} in {self._index.where}>"

    @property
    def lengths(self) -> npt.NDArray[np.int64]:
        """The number of steps of each episode."""
        lengths = self._index.lengths.view()
        lengths.flags.writeable = False
        return lengths

    def window(self, i: int, start: int | None, stop: int | None) -> dict[str, Any]:
        """The steps `[start:stop]` of the i-th episode.

        Arrays of T+1 rows keep their extra row, and what has no time axis stays whole.
        """
        return self._reader.read(self._position(i), slice(start, stop))

    def _position(self, i: int) -> int:
        if not -len(self) <= (position := operator.index(i)) < len(self):
            raise IndexError(f"There is no episode {position} among {len(self):,}.")
        return position % len(self)


def open(
    path: PathLike,
    name: str | None = None,
    *,
    split: str | None = None,
    columns: str | Sequence[str] | None = None,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> Episodes:
    """Open the episodes of an export, whether its rows are episodes or steps.

    Args:
        path: The export: local, on S3 or on the Hub.
        name: The config, if there are several.
        split: The split, if there are several.
        columns: The arrays, attributes or groups to read, such as "obs". By default all.
        revision: The branch, tag or commit of a Hub dataset.
    """
    index = EpisodeIndex(*_find(path, name, split, Access(storage_options, token, None, revision)))
    return Episodes(index, [columns] if isinstance(columns, str) else columns)


def read(
    path: PathLike,
    id: int | str,
    name: str | None = None,
    *,
    split: str | None = None,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> dict[str, Any]:
    """Fetch the one episode that has this id. To read many, `open` the export once."""
    index = EpisodeIndex(*_find(path, name, split, Access(storage_options, token, None, revision)))
    if not (index.roles.id or index.roles.by_step):
        raise HfxError(f"{index.where} has no column 'id', so it does not hold episodes.")
    found = [position for position, own in enumerate(index.ids) if own == id]
    if len(found) != 1:
        cure = " Take them by position, from hfx.episodes.open." if found else ""
        raise HfxError(
            f"{index.where} has {len(found):,} episodes with the id {id!r}, not one.{cure}"
        )
    return Episodes(index, None)[found[0]]


def nest(row: Any, features: Any) -> dict[str, Any]:
    """Turn a row back into nested dicts and tuples of numpy arrays.

    JPEG frames are decoded into one array, text becomes a list of strings, and what an episode
    lacks is left out.

    Args:
        row: One row of the dataset, in any format. `dataset.with_format("arrow")[i]` is fastest.
        features: The dataset's features, which hold the dtypes.
    """
    spec = compat.spec_of(features)
    row = row.to_arrow() if hasattr(row, "to_arrow") else row  # Polars.
    if isinstance(row, Mapping):
        is_one = not any(is_batch(given, spec[name]) for name, given in row.items())
    else:
        is_one = len(row) == 1
    if not is_one:
        raise HfxError("nest takes one row, not a batch. Call it for each: nest(dataset[i], ...).")
    if isinstance(row, pa.Table):
        columns = zip(row.column_names, row.columns, strict=True)
        found = {name: from_arrow(combined(own), spec[name]) for name, own in columns}
    else:
        cells = row if isinstance(row, Mapping) else {name: row[name].iloc[0] for name in row}
        found = {name: restored(given, spec[name]) for name, given in cells.items()}
    return nested(found, paths_of(spec))


def metadata(
    path: PathLike,
    name: str | None = None,
    *,
    split: str | None = None,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> list[dict[str, Any]]:
    """All that was not row data, as one dict for each source file.

    "minari" is Minari's metadata.json, "attributes" maps a path to its attributes, and "arrays"
    maps a path to an array such as a mask or a weight matrix.
    """
    snapshot, record = _find(path, name, split, Access(storage_options, token, None, revision))
    if not (calls := Metadata.read([snapshot.file(each.path) for each in record.attachments])):
        raise HfxError(f"{snapshot.store} was not converted from arrays.")
    return [source for call in calls for source in _loaded(call)]


def _find(
    path: PathLike, config: str | None, split: str | None, access: Access
) -> tuple[Snapshot, SplitRecord]:
    snapshot = Snapshot.read(open_store(path, access).pinned())
    return snapshot, snapshot.member(config, split)


def _loaded(call: Metadata) -> list[Entry]:
    """With their arrays, and their attributes in their dtypes."""
    if call.archive:
        with call.archive.open() as stream, np.load(stream, allow_pickle=False) as archive:
            for source in call.sources:
                source["arrays"] = {path: archive[key] for path, key in source["arrays"].items()}
    for source in call.sources:
        for path, dtypes in source.pop("attribute_dtypes").items():
            attributes = source["attributes"][path]
            attributes |= {key: _typed(attributes[key], dtype) for key, dtype in dtypes.items()}
    return call.sources


def _typed(given: Any, dtype: str) -> Any:
    if np.dtype(dtype).kind == "S":
        given = np.char.encode(given, "utf-8", "surrogateescape")
    return np.asarray(given, dtype)[()]
