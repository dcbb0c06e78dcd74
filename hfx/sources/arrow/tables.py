"""Take Arrow data as other libraries hand it over."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from hfx.data.arrow.sizes import row_sizes, spans
from hfx.data.from_arrow import schema_of
from hfx.data.schema import Schema
from hfx.data.spec import Spec, kind, transform
from hfx.sources.base import Batch, Part
from hfx.sources.media import MediaFiles
from hfx.sources.table import SharedTable, TablePart


def features_of(arrow: pa.Schema) -> Schema:
    """Polars hands out strings as views, a type that most releases of `datasets` lack."""

    def plain(node: Spec) -> Spec:
        is_value = kind(node) == "Value"
        return {**node, "dtype": node["dtype"].removesuffix("_view")} if is_value else node

    return Schema(transform(schema_of(arrow).spec, plain))


def bounded(table: pa.Table, budget: int, weight: int | None = None) -> Iterator[Batch]:
    """A producer may put all its rows into one batch. By default, rows weigh their bytes."""
    sizes = row_sizes(table)  # Older releases of Arrow cannot measure views.
    total = max(1, int(sizes.sum()))
    for start, stop in spans(sizes, budget):
        size = int(sizes[start:stop].sum())
        yield Batch(table[start:stop], size if weight is None else size * weight // total)


def held_part(table: pa.Table, schema: Schema, media: MediaFiles) -> Part:
    return TablePart(SharedTable(_Held(table), ()), schema, range(len(table)), media)


@dataclass(frozen=True)
class _Held:
    """A table that is in memory already."""

    table: pa.Table

    def __call__(self) -> pa.Table:
        return self.table
