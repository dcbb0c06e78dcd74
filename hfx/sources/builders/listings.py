"""The rows of a media folder, from the names of its folders or from its metadata files."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import methodcaller
from typing import Any, NamedTuple

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data.cast import cast_table
from hfx.data.schema import Schema
from hfx.data.spec import MEDIA, Spec, kind, transform, value, walk
from hfx.format.names import DEFAULT_CONFIG, DEFAULT_SPLIT
from hfx.sources.base import ReadContext
from hfx.sources.builders.compat import folder_rows, with_media
from hfx.sources.csv.entry import CSV
from hfx.sources.entry import Input, Request
from hfx.sources.json.entry import JSON
from hfx.sources.naming import split_folder
from hfx.sources.parquet.entry import PARQUET
from hfx.sources.rows import RowReader
from hfx.stores.base import Store

_READERS = {each.name: each for each in (CSV, JSON, PARQUET)}


class Listing(NamedTuple):
    """Rows whose media is given by paths in one folder."""

    folder: Store
    schema: Schema
    table: pa.Table
    # For each row, the names of its inputs.
    files: Sequence[Sequence[str]]


def by_folders(builder: str, media: Sequence[Input], has_labels: bool) -> Iterator[Listing]:
    """A file's folder is its label, unless that is the folder of its split or of all."""
    if not media:
        return
    names = sorted(each.name for each in media)  # Stock's order.
    labelled = [n for n in names if has_labels and posixpath.dirname(n) != split_folder(n)]
    spec, rows = folder_rows(builder, labelled or names[:1])
    column = next(iter(spec))
    labels = {row[column]: row.get("label") for row in rows}
    ordered = sorted(media, key=lambda each: each.name)
    for _, run in groupby(ordered, key=lambda each: each.folder.url):
        inputs = list(run)
        rows = [{column: each.path, "label": labels.get(each.name)} for each in inputs]
        files = [[each.name] for each in inputs]
        yield Listing(inputs[0].folder, Schema(spec), _table(rows, spec), files)


def by_metadata(
    builder: str, metadata: Sequence[Input], media: Mapping[str, Input]
) -> Iterator[Listing]:
    """The builder is shown only the columns that name files. The others stay exactly as read."""
    for file, (schema, table) in zip(metadata, _read(metadata), strict=True):
        naming = [name for name, spec in schema.spec.items() if _names_files(name, spec)]
        if not naming:
            raise HfxError(
                f"{file} has no column file_name to tie its rows to the media beside it. Add one, "
                f"or convert it as a table with --format {file.format}."
            )
        if not len(table):
            continue
        try:
            spec, rows = folder_rows(builder, [file.name], table.select(naming))
        except ValueError as error:
            raise HfxError(f"{file}: {error}") from error
        except TypeError as error:  # Older builders take no null for a name.
            raise HfxError(f"{file} has a row that names no file. Give it a name.") from error
        files = [_files(row, spec, f"{file}, row {at}", media) for at, row in enumerate(rows, 1)]
        in_folder = methodcaller("removeprefix", file.name.removesuffix(file.path))
        rows = [with_media(row, spec, in_folder) for row in rows]
        features = list(schema.spec.items())
        for old, new, column in zip(naming, spec, _table(rows, spec).columns, strict=True):
            if new != old and new in schema.spec:
                raise HfxError(f"{file} has a column {new!r}, as {old!r} will be named. Rename it.")
            features[place := table.column_names.index(old)] = new, spec[new]
            table = table.set_column(place, new, column)
        yield Listing(file.folder, Schema(dict(features)), table, files)


def _read(metadata: Sequence[Input]) -> Iterator[tuple[Schema, pa.Table]]:
    """With hfx's own readers, and with the types of all rows of all files."""
    if len({each.format for each in metadata}) > 1:
        names = listed(each.name for each in metadata)
        raise HfxError(f"The metadata files are of several formats: {names}. Keep one format.")
    groups = {(DEFAULT_CONFIG, DEFAULT_SPLIT): metadata}
    (split,) = _READERS[metadata[0].format or ""].source(groups, Request()).splits
    context = ReadContext(split.schema or Schema({}), split.types)
    if split.types:
        (scan := RowReader(split.parts, context)).drain()
        context = replace(context, schema=(scan.types or split.types).schema, types=scan.types)
    for part in split.parts:
        tables = [rows.table for rows in RowReader([part], context)]
        yield context.schema, pa.concat_tables([context.schema.arrow.empty_table(), *tables])


def _names_files(name: str, spec: Spec) -> bool:
    return any(path.endswith(("file_name", "file_names")) for path, _ in walk(spec, name))


def _files(row: Any, spec: Spec, where: str, media: Mapping[str, Input]) -> list[str]:
    names: list[str] = []
    with_media(row, spec, names.append)
    if missing := [name for name in names if name not in media]:
        raise HfxError(f"{where} names {missing[0]}, which is not among the media files.")
    if not names:
        raise HfxError(f"{where} names no file. Give it a file_name, or remove it.")
    return names


def _table(rows: Sequence[Mapping[str, Any]], spec: Spec) -> pa.Table:
    def as_text(node: Spec) -> Spec:
        return value("string") if kind(node) in (*MEDIA, "ClassLabel") else node

    table = pa.Table.from_pylist(rows, Schema(transform(spec, as_text)).arrow)
    return cast_table(table, Schema(spec))
