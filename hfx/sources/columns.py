"""The columns of a source: those that its folders add, and those that the user keeps."""

import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data.infer import InferredTypes
from hfx.data.schema import Schema, spec_of
from hfx.data.spec import NULL, Spec
from hfx.sources.base import Batch, Part, ReadContext, Source, Split
from hfx.sources.formats import Request
from hfx.sources.metadata import without_values
from hfx.stores.base import Store

Columns = tuple[str, ...]
# The values of a file's partition folders, by column.
Partition = Mapping[str, pa.Scalar]

_PEEK_BYTES = 64 << 10


def column_names(given: str | Iterable[str] | None) -> Columns | None:
    """What the user passed as `columns=`."""
    if given is None:
        return None
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not names or not all(isinstance(name, str) for name in names):
        raise HfxError(f"columns={given!r} is not a list of one or more names.")
    return tuple(dict.fromkeys(names))


def require_columns(wanted: Sequence[str], there: Iterable[str], whose: str = "The source") -> None:
    known = dict.fromkeys(there)
    if missing := [repr(name) for name in wanted if name not in known]:
        others = f" It has {listed(map(repr, known), 20)}." if known else ""
        raise HfxError(f"{whose} has no column {listed(missing)}.{others}")


def kept(spec: Spec, columns: Sequence[str] | None) -> Spec:
    return spec if columns is None else {name: spec[name] for name in columns if name in spec}


def _is_within(path: str, columns: Iterable[str]) -> bool:
    """Whether a field such as `turns[].role` is in one of the columns."""
    return f"{path}.".startswith(tuple(name + to for name in columns for to in ".["))


def as_requested(
    source: Source, request: Request, partitions: Mapping[str, Partition], *, is_joined: bool
) -> Source:
    """With the columns of `partitions`, which has them by input, and only the requested ones.

    `is_joined` says that nothing but their names has put the files into their splits.
    """
    columns = column_names(request.columns)
    added = {key: spec_of(one.type) for own in partitions.values() for key, one in own.items()}
    if request.schema and (extra := kept(added, columns).keys() - request.schema.spec.keys()):
        raise HfxError(
            f"The folders' names hold the column {min(extra)!r}, which the features lack. Add it "
            "to them, or leave it out with --columns."
        )
    if columns and source.splits:
        _require_somewhere([name for name in columns if name not in added], source.splits)
    choice, splits = _Choice(columns, added), []
    for split in source.splits:
        first = _first_columns(split, request) if is_joined and not request.schema else None
        if columns or added or first or request.media_root:
            parts = [
                InputPart(part, choice, partitions.get(part.name, {}), first, request.media_root)
                for part in split.parts
            ]
            schema, types = choice.schema(split.schema), choice.types(split.types)
            split = replace(split, parts=parts, schema=schema, types=types)
        splits.append(_without_traces(split, columns) if columns else split)
    return replace(source, splits=splits)


def _without_traces(split: Split, columns: Columns) -> Split:
    """Without the details and attachments that may tell of other columns."""
    details = split.details
    saved = details.saved and {k: v for k, v in details.saved.items() if k in ("in_dict", "split")}
    json_text = [path for path in details.json_text if _is_within(path, columns)]
    details = replace(details, saved=saved, own_features=None, json_text=json_text)
    return replace(split, details=details, attachments=without_values(split.attachments))


def _require_somewhere(columns: Sequence[str], splits: Sequence[Split]) -> None:
    """A split may lack a column, as a test set lacks its labels, but some split must have it."""
    there = {name: None for split in splits for name in _known_columns(split)}
    for split in (each for each in splits if not _known_columns(each)):
        for names in (own for part in split.parts for own in _columns_in(part, split, columns)):
            there |= names
            if there.keys() >= set(columns):
                return
    require_columns(columns, there)


def _known_columns(split: Split) -> Spec:
    """Empty where only the rows tell them, and any row may bring one."""
    return split.schema.spec if split.schema else split.types.spec if split.types else {}


def _columns_in(part: Part, split: Split, wanted: Sequence[str] | None = None) -> Iterator[Spec]:
    """The columns so far, batch by batch."""
    context = ReadContext(Schema({}), split.types, skip_bad_lines=True, columns=wanted)
    batches = part.batches(replace(context, batch_bytes=_PEEK_BYTES))
    return (batch.types.spec for batch in batches if batch.types and batch.types.spec)


class _FirstColumns(NamedTuple):
    """The columns that a split begins with. Each of its files must have one of them."""

    owner: str
    names: Collection[str]
    # The split with only that file, if later rows of it may bring more.
    split: Split

    def require_in(self, part: Part, own: Collection[str]) -> None:
        later = (spec for first in self.split.parts for spec in _columns_in(first, self.split))
        if own and all(set(own).isdisjoint(names) for names in chain([self.names], later)):
            is_namesake = posixpath.basename(part.name) == posixpath.basename(self.owner)
            pattern = "{config}/{split}.*" if is_namesake else "{config}.*"
            raise HfxError(
                f"{part.name} shares no column with {self.owner}, so it is another table. Convert "
                f"it on its own, or give each file a config: --pattern {pattern!r}."
            )


def _first_columns(split: Split, request: Request) -> _FirstColumns | None:
    """Refuse files that share no column. Returns what to check if only their rows can tell."""
    partitions = {name for each in request.found for name in each.partitions}
    first, empty = None, replace(split, parts=())
    if (stored := request.stored(split.key)) and stored.features and not request.columns:
        first = _FirstColumns(f"split {stored.name!r}", stored.features.keys() - partitions, empty)
    if known := _known_columns(split):
        for part in (each for each in split.parts if each.rows != 0):
            if own := (part.schema.spec if part.schema else known).keys() - partitions:
                first = first or _FirstColumns(part.name, own, empty)
                first.require_in(part, own)
        return None
    for part in split.parts[:-1]:
        if not first and (own := next(_columns_in(part, split), {}).keys() - partitions):
            first = _FirstColumns(part.name, own, replace(split, parts=[part]))
    return first


@dataclass(frozen=True)
class _Choice:
    """The columns to keep, or None for all, and those to add."""

    columns: Columns | None
    added: Spec

    def spec(self, own: Spec) -> Spec:
        added = {name: spec for name, spec in self.added.items() if own.get(name, NULL) == NULL}
        return kept(own | added, self.columns)

    def schema(self, own: Schema | None) -> Schema | None:
        return own and Schema(self.spec(own.spec))

    def types(self, own: InferredTypes | None) -> InferredTypes | None:
        return _ChosenTypes(own, self) if own and (self.columns or self.added) else own


@dataclass(frozen=True)
class _ChosenTypes(InferredTypes):
    """Inferred types, with some columns left out or added."""

    whole: InferredTypes
    choice: _Choice

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        return Schema(self.choice.spec(self.whole.schema.spec))

    @property
    def spec(self) -> Spec:
        return self.choice.spec(self.whole.spec)

    def merge(self, other: "_ChosenTypes") -> "_ChosenTypes":
        return replace(self, whole=self.whole.merge(other.whole))

    def ordered_after(self, guess: "_ChosenTypes") -> "_ChosenTypes":
        return replace(self, whole=self.whole.ordered_after(guess.whole))

    def warnings(self) -> list[tuple[str, str]]:
        return [each for each in self.whole.warnings() if _is_within(each[0], self.spec)]

    def notes(self) -> list[tuple[str, str]]:
        return [each for each in self.whole.notes() if _is_within(each[0], self.spec)]

    def to_json(self) -> Any:
        return self.whole.to_json()

    def from_json(self, content: Any) -> "_ChosenTypes":
        return replace(self, whole=self.whole.from_json(content))


@dataclass(eq=False, repr=False)
class InputPart(Part):
    """The part of a format, with what `convert` does to the rows of every format."""

    whole: Part
    choice: _Choice
    partition: Partition
    first: _FirstColumns | None
    media_root: Store | None

    def __post_init__(self) -> None:
        whole = self.whole
        self.weight, self.rows, self.name = whole.weight, whole.rows, whole.name
        self.files, self.is_stream = whole.files, whole.is_stream
        self.schema = self.choice.schema(whole.schema)
        changes = filter(None, [self.choice.columns, list(self.partition.items())])
        self.identity = whole.identity and " ".join(map(str, [whole.identity, *changes]))

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        types = context.types.whole if isinstance(context.types, _ChosenTypes) else context.types
        columns, first = self.choice.columns, self.first
        context = replace(context, types=types, columns=columns, media_root=self.media_root)
        for batch in self.whole.batches(context):
            table = batch.table
            if first and len(table):
                self._require_shared(first, table)
                first = None
            for name, value in self.partition.items():
                table = self._filled(table, name, value)
            if columns:
                table = table.select([name for name in columns if name in table.column_names])
            yield batch._replace(table=table, types=self.choice.types(batch.types))
            del batch, table  # Or they stay in memory while the next are read.

    def slice(self, start: int, stop: int) -> Part:
        return replace(self, whole=self.whole.slice(start, stop))

    def for_sampling(self) -> Part:
        return replace(self, whole=self.whole.for_sampling())

    def close(self) -> None:
        self.whole.close()

    def _require_shared(self, first: _FirstColumns, table: pa.Table) -> None:
        """A table has the columns of other files too, as nulls. One value settles it."""
        if any(table[n].null_count < len(table) for n in table.column_names if n in first.names):
            return
        own: Spec = {}
        for own in _columns_in(self.whole, first.split):
            if not own.keys().isdisjoint(first.names):
                return
        first.require_in(self, own)

    def _filled(self, table: pa.Table, name: str, value: pa.Scalar) -> pa.Table:
        """A row's own value goes before that of its folder."""
        if name not in table.column_names:
            return table.append_column(name, pa.repeat(value, len(table)))
        column = table[name]
        try:
            if column.null_count == len(column):
                column = pa.repeat(value, len(column))
            elif column.null_count:
                column = column.fill_null(value.cast(column.type))
        except pa.ArrowException as error:
            raise HfxError(
                f"{self.name}: the column {name!r} has another type than the value in its "
                "folder's name. Rename the folder."
            ) from error
        return table.set_column(table.column_names.index(name), name, column)
