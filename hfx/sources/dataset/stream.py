"""An `IterableDataset`: read once, as it comes, with or without known features."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import chat, compat
from hfx.data.cast import cast_table
from hfx.data.from_arrow import schema_of
from hfx.data.schema import Schema
from hfx.data.spec import MEDIA, ConflictError, kind
from hfx.sources.base import Batch, InferredTypes, Part, ReadContext
from hfx.sources.dataset.columns import array_of
from hfx.sources.dataset.examples import MISFITS, Example, ExampleTypes, ExampleWalk, conflict_error
from hfx.sources.media import MediaFiles

_BATCH_ROWS = 1000
_ARROW_BATCH_ROWS = 256
_REMEMBERED_FORMS = 10_000


@dataclass(frozen=True)
class StreamTypes(InferredTypes):
    """The features of a stream's rows so far."""

    schema: Schema
    varied: chat.Varied = frozenset()

    def merge(self, other: "StreamTypes") -> "StreamTypes":
        widener = chat.Widener()
        schema = Schema(widener.widen(self.recipe, other.recipe))
        return replace(self, schema=schema, varied=self.varied | other.varied | widener.varied)

    def warnings(self) -> Iterator[tuple[str, str]]:
        return chat.warnings(self.recipe, self.varied)

    def notes(self) -> Iterator[tuple[str, str]]:
        return chat.notes(self.recipe, self.varied)


class StreamPart(Part):
    """All rows of a stream."""

    is_stream = True
    weight = 0

    def __init__(self, stream: Any, schema: Schema | None) -> None:
        self._stream, self.schema = stream, schema
        self._media = MediaFiles(tokens=compat.stream_tokens(stream))
        self._types, self._row = StreamTypes(Schema({})), 0

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        arrow = compat.stream_tables(self._stream, _ARROW_BATCH_ROWS)
        for table in self._typed(arrow) if arrow else self._from_python(context.batch_bytes):
            self._row += table.num_rows
            batch = Batch(table, table.nbytes, None if self.schema else self._types)
            yield from self._media.embedded([batch], self._current, context)

    @property
    def _current(self) -> Schema:
        return self.schema or self._types.schema

    def _typed(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for table in tables:
            own = None if self.schema else schema_of(table.schema)
            try:
                if own:
                    self._types = self._types.merge(StreamTypes(own))
                typed = cast_table(_with_media_cast(table, self._current), self._current, own)
            except ConflictError as conflict:
                raise conflict_error(conflict, self._row) from None
            except (HfxError, *MISFITS) as error:
                raise HfxError(
                    f"The rows from {self._row:,} on do not fit the stream's features. {error}"
                ) from error
            yield typed

    def _from_python(self, budget: int) -> Iterator[pa.Table]:
        forms: set[Hashable] = set()
        batch: list[Example] = []
        size = 0
        for example in compat.stream_examples(self._stream):
            walk = ExampleWalk()
            plain, form = walk.of(example)
            if not self.schema and form not in forms:
                self._widen(plain, self._row + len(batch))
                if len(forms) < _REMEMBERED_FORMS:
                    forms.add(form)
            batch.append(plain)
            size += walk.size
            if len(batch) == _BATCH_ROWS or size >= budget:
                yield self._table(batch, self._current)
                batch, size = [], 0
        if batch:
            yield self._table(batch, self._current)

    def _widen(self, example: Example, row: int) -> None:
        types = ExampleTypes()
        own = Schema(types.of(example, row))
        try:
            self._types = self._types.merge(StreamTypes(own, types.varied))
        except ConflictError as conflict:
            raise conflict_error(conflict, row) from None

    def _table(self, batch: list[Example], schema: Schema) -> pa.Table:
        for index, example in enumerate(batch):
            if extra := example.keys() - schema.spec.keys():
                raise HfxError(
                    f"Row {self._row + index:,} has the column {min(extra)!r}, which is not in "
                    "the stream's features. Add it to them, or remove it."
                )
        if not schema.spec:
            schema.require_storable()
        columns = [
            self._column([row.get(name) for row in batch], name, schema) for name in schema.spec
        ]
        table = pa.table(columns, schema=schema.arrow)
        return cast_table(table, schema) if self.schema else table

    def _column(self, values: list[Any], name: str, schema: Schema) -> pa.Array:
        def convert(some: list[Any]) -> pa.Array:
            return array_of(some, schema.spec[name], schema.arrow.field(name).type)

        try:
            return convert(values)
        except MISFITS as error:
            for index, one in enumerate(values):
                try:
                    convert([one])
                except MISFITS as cause:
                    raise HfxError(
                        f"Column {name!r} in row {self._row + index:,} does not fit its type. "
                        f"({cause})"
                    ) from cause
            raise HfxError(f"Column {name!r} from row {self._row:,} on: {error}") from error


def _with_media_cast(table: pa.Table, schema: Schema) -> pa.Table:
    """`datasets` takes more for media than bytes and paths, such as lists of pixels."""
    for place, name in enumerate(table.column_names if schema.has_media else ()):
        if kind(spec := schema.spec.get(name, {})) in MEDIA:
            cast = compat.cast_as_stock_does(table.select([place]), Schema({name: spec}).features)
            table = table.set_column(place, name, cast.column(0))
    return table
