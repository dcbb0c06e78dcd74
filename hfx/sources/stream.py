"""An `IterableDataset`: read once, as it comes, with or without known features."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from hfx import compat
from hfx.arrow.reshape import conform_table
from hfx.errors import HfxError
from hfx.features.from_arrow import schema_of
from hfx.features.schema import Schema
from hfx.features.spec import ConflictError, Spec, has_media, widen
from hfx.sources.base import Part, Reading
from hfx.sources.examples import MISFITS, Example, Survey, conflict_error, example_spec
from hfx.sources.media import MediaFiles

_BATCH_ROWS = 1000
_ARROW_BATCH_ROWS = 256
_REMEMBERED_FORMS = 10_000


class StreamPart(Part):
    is_stream = True
    weight = 0

    def __init__(self, stream: Any, schema: Schema | None) -> None:
        self._stream = stream
        self._declared = schema
        self._media = MediaFiles(tokens=compat.stream_tokens(stream))
        self._row = 0

    def tables(self, reading: Reading) -> Iterator[pa.Table]:
        arrow = compat.stream_tables(self._stream, _ARROW_BATCH_ROWS)
        for table in self._from_python(reading) if arrow is None else self._typed(arrow, reading):
            self._row += table.num_rows
            schema = self._declared or reading.schema
            yield from self._media.embedded([(table, table.nbytes)], schema, reading)

    def _typed(self, tables: Iterable[pa.Table], reading: Reading) -> Iterator[pa.Table]:
        for table in tables:
            if not self._declared:
                self._widen(reading, schema_of(table.schema).spec, self._row)
                yield conform_table(table, reading.schema.arrow)
                continue
            try:
                yield compat.cast_as_stock_does(table, self._declared.features)
            except MISFITS as error:
                raise HfxError(
                    f"The rows from {self._row:,} on do not fit the stream's features. ({error})"
                ) from error

    def _from_python(self, reading: Reading) -> Iterator[pa.Table]:
        forms: set[Hashable] = set()
        batch: list[Example] = []
        size = 0
        for example in compat.stream_examples(self._stream):
            survey = Survey()
            plain, form = survey.of(example)
            if not self._declared and form not in forms:
                row = self._row + len(batch)
                self._widen(reading, example_spec(plain, row), row)
                if len(forms) < _REMEMBERED_FORMS:
                    forms.add(form)
            batch.append(plain)
            size += survey.size
            if len(batch) == _BATCH_ROWS or size >= reading.batch_bytes:
                yield self._table(batch, self._declared or reading.schema)
                batch, size = [], 0
        if batch:
            yield self._table(batch, self._declared or reading.schema)

    def _widen(self, reading: Reading, spec: Spec, row: int) -> None:
        try:
            widened = Schema(widen(reading.schema.spec, spec))
        except ConflictError as conflict:
            raise conflict_error(conflict, row) from None
        if widened != reading.schema:
            reading.schema = widened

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
            if self._declared or has_media(schema.spec[name]):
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
