"""An `IterableDataset`: read once, as it comes, with or without known features."""

import datetime
import decimal
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from hfx import compat
from hfx.arrow.reshape import conform_table
from hfx.errors import HfxError
from hfx.features.from_arrow import schema_of, spec_of
from hfx.features.schema import Schema
from hfx.features.spec import NULL, ConflictError, Spec, has_media, join, list_of, value, widen
from hfx.sources.base import Part, Reading
from hfx.sources.media import MediaFiles

_BATCH_ROWS = 1000
_ARROW_BATCH_ROWS = 256
_REMEMBERED_FORMS = 10_000
_SCALARS = {str, int, float, bool, bytes, type(None)}
_MISFITS = (pa.ArrowException, TypeError, ValueError, OverflowError, KeyError, AttributeError)

Example = Mapping[str, Any]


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
            except _MISFITS as error:
                raise HfxError(
                    f"The rows from {self._row:,} on do not fit the stream's features. ({error})"
                ) from error

    def _from_python(self, reading: Reading) -> Iterator[pa.Table]:
        forms: set[Hashable] = set()
        batch: list[Example] = []
        size = 0
        for example in compat.stream_examples(self._stream):
            survey = _Survey()
            plain, form = survey.of(example)
            if not self._declared and form not in forms:
                row = self._row + len(batch)
                self._widen(reading, _example_spec(plain, row), row)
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
            raise _conflict(conflict, row) from None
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
        except _MISFITS as error:
            for index, one in enumerate(values):
                try:
                    convert([one])
                except _MISFITS as cause:
                    raise HfxError(
                        f"Column {name!r} in row {self._row + index:,} does not fit its type. "
                        f"({cause})"
                    ) from cause
            raise HfxError(f"Column {name!r} from row {self._row:,} on: {error}") from error


class _Survey:
    """Walks an example once. Examples of one form have one type, so few need a closer look."""

    def __init__(self) -> None:
        self.size = 0

    def of(self, given: Any) -> tuple[Any, Hashable]:
        """The value in plain Python, and its form."""
        kind: Any = type(given)
        if kind in _SCALARS:
            self.size += len(given) if kind in (str, bytes) else 8
            return given, kind
        if isinstance(given, Mapping):
            pairs = {name: self.of(child) for name, child in given.items()}
            form = tuple((name, pair[1]) for name, pair in pairs.items())
            return {name: pair[0] for name, pair in pairs.items()}, form
        if isinstance(given, list | tuple):
            if (kinds := frozenset(map(type, given))) <= {int, float, bool}:
                self.size += 8 * len(given)
                return list(given), kinds
            items = [self.of(item) for item in given]
            return [item for item, _ in items], frozenset(form for _, form in items)
        if isinstance(given, np.ndarray) and given.dtype != object:
            self.size += given.nbytes
            return compat.python_objects(given), (given.dtype.kind, given.itemsize, given.ndim)
        if _is_image(given):
            self.size += given.width * given.height * len(given.getbands())
            # `datasets` would save a decoded JPEG as JPEG again, which changes its pixels.
            lossy = given.format not in (None, "PNG") and not getattr(given, "filename", "")
            return given.copy() if lossy else given, "image"
        if isinstance(given, np.generic | datetime.date | datetime.time | decimal.Decimal):
            return given, (kind, str(getattr(given, "tzinfo", "")))
        self.size += 1 << 16
        plain = compat.python_objects(given)
        return (given, kind.__name__) if type(plain) is kind else self.of(plain)


def _example_spec(example: Example, row: int) -> Spec:
    try:
        return _value_spec(example, "")
    except ConflictError as conflict:
        raise _conflict(conflict, row) from None
    except _UnknownError as unknown:
        raise HfxError(
            f"Column {unknown.args[0]!r} in row {row:,} has no Arrow type ({unknown.args[1]}). "
            "Give the stream features=."
        ) from None


class _UnknownError(Exception):
    pass


def _value_spec(given: Any, path: str) -> Spec:
    if isinstance(given, Mapping):
        if not all(isinstance(name, str) for name in given):
            raise _UnknownError(path, "its keys are not strings")
        return {name: _value_spec(child, join(path, name)) for name, child in given.items()}
    if isinstance(given, list):
        if set(map(type, given)) - {type(None)} == {int, float}:
            return list_of(value("float64"))  # One value, such as [0, 0.5].
        item = NULL
        for one in {_Survey().of(one)[1]: one for one in given}.values():
            item = widen(item, _value_spec(one, f"{path}[]"), f"{path}[]")
        return list_of(item)
    if _is_image(given):
        return {"_type": "Image"}
    if isinstance(given, decimal.Decimal):
        raise _UnknownError(path, "the digits of later decimals are unknown")
    try:
        return spec_of(pa.array([given]).type, None, path)
    except _MISFITS as error:
        raise _UnknownError(path, error) from None


def _conflict(conflict: ConflictError, row: int) -> HfxError:
    return HfxError(
        f"In row {row:,} of the stream, {conflict} as before. Make the values one type, or give "
        "the stream features=."
    )


def _is_image(given: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(given, pillow.Image)
