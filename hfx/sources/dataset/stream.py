"""An `IterableDataset`: read once, as it comes, with or without known features."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.arrow.reshape import conform_table
from hfx.data.from_arrow import schema_of
from hfx.data.schema import Schema
from hfx.data.spec import ConflictError, Spec, has_media
from hfx.data.widening import widen
from hfx.sources.base import Batch, InferredTypes, Part, ReadContext
from hfx.sources.dataset.examples import MISFITS, Example, ExampleWalk, conflict_error, example_spec
from hfx.sources.media import MediaFiles

_BATCH_ROWS = 1000
_ARROW_BATCH_ROWS = 256
_REMEMBERED_FORMS = 10_000


@dataclass(frozen=True)
class StreamTypes(InferredTypes):
    """The features of a stream's rows so far."""

    schema: Schema

    def merge(self, other: InferredTypes) -> "StreamTypes":
        return StreamTypes(Schema(widen(self.recipe, other.recipe)))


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
            if not self.schema:
                self._widen(schema_of(table.schema).spec, self._row)
                yield conform_table(table, self._current.arrow)
                continue
            try:
                yield compat.cast_as_stock_does(table, self.schema.features)
            except MISFITS as error:
                raise HfxError(
                    f"The rows from {self._row:,} on do not fit the stream's features. ({error})"
                ) from error

    def _from_python(self, budget: int) -> Iterator[pa.Table]:
        forms: set[Hashable] = set()
        batch: list[Example] = []
        size = 0
        for example in compat.stream_examples(self._stream):
            walk = ExampleWalk()
            plain, form = walk.of(example)
            if not self.schema and form not in forms:
                row = self._row + len(batch)
                self._widen(example_spec(plain, row), row)
                if len(forms) < _REMEMBERED_FORMS:
                    forms.add(form)
            batch.append(plain)
            size += walk.size
            if len(batch) == _BATCH_ROWS or size >= budget:
                yield self._table(batch, self._current)
                batch, size = [], 0
        if batch:
            yield self._table(batch, self._current)

    def _widen(self, spec: Spec, row: int) -> None:
        try:
            self._types = self._types.merge(StreamTypes(Schema(spec)))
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
        return conform_table(pa.table(columns, names=list(schema.spec)), schema.arrow)

    def _column(self, values: list[Any], name: str, schema: Schema) -> pa.Array:
        def convert(some: list[Any]) -> pa.Array:
            if self.schema or has_media(schema.spec[name]):
                return compat.encode_column(some, name, schema.features)
            return pa.array(some, schema.arrow.field(name).type)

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
