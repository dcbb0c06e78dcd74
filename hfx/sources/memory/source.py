"""The source of `hfx.save`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import datasets

from hfx.common.errors import HfxError
from hfx.data.schema import Schema
from hfx.format.names import DEFAULT_SPLIT
from hfx.reader.state import SavedState
from hfx.sources.base import Batch, Part, ReadContext, Source, Split
from hfx.sources.columns import Columns, kept, require_columns
from hfx.sources.dataset.source import dataset_source
from hfx.sources.dataset.stream import StreamPart, StreamTypes
from hfx.sources.memory.compat import stream_of
from hfx.sources.memory.frames import frame_part

_DATASETS = datasets.Dataset | datasets.IterableDataset
_TAKES = "hfx.save takes a dataset, a data frame or Arrow stream, dicts as rows, or a dict of these"
_FOR_COLUMNS = "For a dict of columns, pass pyarrow.table(data) or Dataset.from_dict(data)."


def memory_source(
    data: Any, config: str, split: str | None, append: bool, columns: Columns | None
) -> Source:
    members = _Members(config, append, columns, isinstance(data, Mapping))
    if not isinstance(data, Mapping):
        return members.checked(members.source(data, split))
    if not data:
        raise HfxError(f"The {type(data).__name__} has no splits, so there is nothing to save.")
    if split is not None:
        raise HfxError("split= is for a single Dataset. A DatasetDict names its own splits.")
    sources = [members.source(member, str(name)) for name, member in data.items()]
    sizes = [each.stored_bytes or 0 for each in sources if each.splits[0].rows != 0]
    about: dict[str, str] = {}
    for each in sources:
        about = each.about.get(config, {}) | about
    whole = Source(
        [each.splits[0] for each in sources],
        whole_configs=frozenset([] if append else [config]),
        about={config: about},
        stored_bytes=sum(sizes) if sizes and all(sizes) else None,
        notes=[note for each in sources for note in each.notes],
        warnings=[warning for each in sources for warning in each.warnings],
        inputs=[file for each in sources for file in each.inputs],
    )
    return members.checked(whole)


@dataclass(frozen=True)
class _Members:
    """Makes a source of each split's data, with only the wanted columns."""

    config: str
    append: bool
    columns: Columns | None
    in_dict: bool
    # The names of all columns so far. Those of a stream show only as it is read.
    seen: set[str] = field(default_factory=set)

    def source(self, data: Any, split: str | None) -> Source:
        if isinstance(data, _DATASETS):
            return self._of_dataset(data, split)
        if hasattr(data, "__arrow_c_stream__"):
            part, varied = frame_part(data, self.columns, self.seen)
        else:
            _require_rows(data)
            part, varied = StreamPart(stream_of(self._rows(data)), None), frozenset()
        name = DEFAULT_SPLIT if split is None else str(split)
        schema, types = (None, StreamTypes(Schema({}))) if part.is_stream else (part.schema, None)
        details = SavedState(self.in_dict, name).details
        only = Split(self.config, name, [part], schema, types, self.append, details=details)
        splits = [replace(only, varied=varied)]
        size = None if schema and schema.has_media else part.weight
        return Source(splits, is_unnamed=split is None, stored_bytes=size or None)

    def checked(self, source: Source) -> Source:
        """A column that no split has is an error, at the latest when the last stream ends."""
        if not self.columns:
            return source
        splits = list(source.splits)
        if not (unknown := [at for at, each in enumerate(splits) if not each.schema]):
            require_columns(self.columns, sorted(self.seen))
        for at in unknown[-1:]:
            splits[at] = replace(splits[at], parts=[*splits[at].parts, _Check(self)])
        return replace(source, splits=splits)

    def _of_dataset(self, data: Any, split: str | None) -> Source:
        if self.columns and data.features is None:
            rows = self._rows(data.with_format(None))
            data = stream_of(rows, data.info, data.split)
        elif self.columns:
            self.seen.update(data.features)
            if not (names := list(kept(data.features, self.columns))):
                require_columns(self.columns, data.features)
            data = data.select_columns(names)
        return dataset_source(data, self.config, split, self.append, self.in_dict)

    def _rows(self, rows: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise HfxError(f"Row {index:,} is {type(row).__name__}, not a dict. {_FOR_COLUMNS}")
            if self.columns:
                self.seen.update(map(str, row))
                row = {name: row.get(name) for name in self.columns}
            yield row


@dataclass(repr=False)
class _Check(Part):
    """Holds no rows. It comes after all streams, when their columns are known."""

    members: _Members
    is_stream = True
    weight = 0

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        require_columns(self.members.columns or (), sorted(self.members.seen))
        return iter(())


def _require_rows(data: Any) -> None:
    if isinstance(data, str | bytes | os.PathLike):
        cure = "The data comes first, then the path. For files, use hfx.migrate or hfx.convert."
    elif isinstance(data, Mapping):
        cure = "Save each config with its own call and config_name=."
    elif not isinstance(data, Iterable):
        cure = "Call it, and pass what it returns." if callable(data) else ""
        cure = "Call its collect() first." if hasattr(data, "collect") else cure
    elif isinstance(data, Sequence) and data and not isinstance(data[0], Mapping):
        raise HfxError(f"{_TAKES}, not a list of {type(data[0]).__name__}. {_FOR_COLUMNS}")
    else:
        return
    raise HfxError(f"{_TAKES}, not {type(data).__name__}. {cure}".rstrip())
