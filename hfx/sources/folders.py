"""Image and audio folders, whose rows come from folder names or metadata files.

Stock's builder says which rows the files make. Those rows hold only names, so that the media is
read as it is written, by several cores.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import counted, listed
from hfx.data.cast import cast_table
from hfx.data.compat import BUILDER_BY_SUFFIX, FOLDER_BUILDERS, folder_rows, with_media
from hfx.data.infer import widest
from hfx.data.schema import Schema, spec_of
from hfx.data.spec import MEDIA, Spec, kind, transform, value, walk
from hfx.format.inputs import InputFiles
from hfx.format.names import DEFAULT_CONFIG, DEFAULT_SPLIT, Key
from hfx.sources.arrow import held_part
from hfx.sources.base import Part, ReadContext, Source, Split
from hfx.sources.csv import CSV
from hfx.sources.formats import Description, Format, Groups, Input, Request
from hfx.sources.json import JSON
from hfx.sources.media import MediaFiles
from hfx.sources.parquet import PARQUET
from hfx.sources.rows import RowReader
from hfx.sources.zip import archives_of, outermost, path_of

_READERS = {each.name: each for each in (CSV, JSON, PARQUET)}


class _MediaRows(NamedTuple):
    """Rows whose media is given by paths in one folder."""

    media: MediaFiles
    schema: Schema
    table: pa.Table
    # For each row, the names of its inputs.
    files: Sequence[Sequence[str]]


def _by_folders(builder: str, media: Sequence[Input], has_labels: bool) -> Iterator[_MediaRows]:
    """Stock is shown one file for each folder, and says which of those are labels."""
    if not media:
        return
    ordered = sorted(media, key=lambda each: each.name)  # Stock's order.
    examples = {
        each.label: posixpath.join(each.label, posixpath.basename(each.name))
        for each in ordered
        if has_labels and each.label
    }
    spec, rows = folder_rows(builder, list(examples.values()) or [ordered[0].name])
    column = next(iter(spec))
    labels = {posixpath.dirname(row[column]): row.get("label") for row in rows}
    for _, run in groupby(ordered, key=lambda each: outermost(each.file).folder.url):
        inputs = list(run)
        rows = [{column: path_of(e.file), "label": labels.get(e.label)} for e in inputs]
        files = [[each.name] for each in inputs]
        folder = outermost(inputs[0].file).folder
        finder = MediaFiles(folder, archives=archives_of(each.file for each in inputs))
        yield _MediaRows(finder, Schema(spec), _table(rows, spec), files)


def _by_metadata(
    builder: str, metadata: Sequence[Input], media: Mapping[str, Input], request: Request
) -> Iterator[_MediaRows]:
    """The builder is shown only the columns that name files. The others stay exactly as read."""
    archives, names = archives_of(each.file for each in media.values()), _by_any_name(media)
    for file, (schema, table) in zip(metadata, _read(metadata, request), strict=True):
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
        files = [_files(row, spec, f"{file}, row {at}", names) for at, row in enumerate(rows, 1)]
        in_folder = partial(_path, names, file.name.removesuffix(path_of(file.files[0])))
        rows = [with_media(row, spec, in_folder) for row in rows]
        features = list(schema.spec.items())
        for old, new, column in zip(naming, spec, _table(rows, spec).columns, strict=True):
            if new != old and new in schema.spec:
                raise HfxError(f"{file} has a column {new!r}, as {old!r} will be named. Rename it.")
            features[place := table.column_names.index(old)] = new, spec[new]
            table = table.set_column(place, new, column)
        confined = MediaFiles(outermost(file.files[0]).folder, is_confined=True, archives=archives)
        yield _MediaRows(confined, Schema(dict(features)), table, files)


def _by_any_name(media: Mapping[str, Input]) -> dict[str, list[str]]:
    """Metadata names the members of a zip file as if that were unpacked."""
    names = defaultdict(list)
    for each in media.values():
        for name in (each.name, *each.unzipped_names):
            names[name].append(each.name)
    return dict(names)


def _path(names: Mapping[str, list[str]], folder: str, name: str) -> str:
    return names[name][0].removeprefix(folder)


def _read(metadata: Sequence[Input], request: Request) -> Iterator[tuple[Schema, pa.Table]]:
    """With hfx's own readers, and with the types of all rows of all files."""
    if len({each.format for each in metadata}) > 1:
        names = listed(each.name for each in metadata)
        raise HfxError(f"The metadata files are of several formats: {names}. Keep one format.")
    groups = {(DEFAULT_CONFIG, DEFAULT_SPLIT): metadata}
    reader = _READERS[metadata[0].format or ""]
    (split,) = reader.source(groups, Request(options=request.options)).splits
    context = ReadContext(split.schema or Schema({}), split.types)
    if split.types:
        (scan := RowReader(split.parts, context)).drain()
        context = replace(context, schema=(scan.types or split.types).schema, types=scan.types)
    for part in split.parts:
        tables = [rows.table for rows in RowReader([part], context)]
        yield context.schema, pa.concat_tables([context.schema.empty_table(), *tables])


def _names_files(name: str, spec: Spec) -> bool:
    return any(path.endswith(("file_name", "file_names")) for path, _ in walk(spec, name))


def _files(row: Any, spec: Spec, where: str, media: Mapping[str, list[str]]) -> list[str]:
    names: list[str] = []
    with_media(row, spec, names.append)
    if missing := [name for name in names if name not in media]:
        raise HfxError(f"{where} names {missing[0]}, which is not among the media files.")
    if not names:
        raise HfxError(f"{where} names no file. Give it a file_name, or remove it.")
    if twins := next((media[name] for name in names if len(media[name]) > 1), None):
        raise HfxError(f"{where} may mean any of {listed(twins)}. Give it one of these names.")
    return [media[name][0] for name in names]


def _table(rows: Sequence[Mapping[str, Any]], spec: Spec) -> pa.Table:
    def as_text(node: Spec) -> Spec:
        return value("string") if kind(node) in (*MEDIA, "ClassLabel") else node

    table = pa.Table.from_pylist(rows, Schema(transform(spec, as_text)).arrow)
    return cast_table(table, Schema(spec))


def _source(groups: Groups, request: Request, builder: str) -> Source:
    keys = {each.name: key for key, inputs in groups.items() for each in inputs}
    media = {each.name: each for each in request.found if each.format == builder}
    metadata = [each for each in request.found if each.format != builder]
    stray: set[str] = set()
    if metadata:
        listings = list(_by_metadata(builder, metadata, media, request))
        unlisted, stray = _unlisted(listings, media)
        listings += _by_folders(builder, unlisted, has_labels=False)
    else:
        listings = list(_by_folders(builder, list(media.values()), has_labels=True))
    listings = [_with_partitions(listing, media) for listing in listings]
    types = widest((each.media.folder, each.schema.spec) for each in listings)
    schema = types.schema
    parts: dict[Key, list[Part]] = {key: [] for key in groups}
    for listing in listings:
        for key, part in _parts(listing, schema, keys):
            parts[key].append(part)
    if not ("label" in schema.spec or metadata or request.columns):
        _refuse_lost_labels(groups, next(iter(schema.spec)))
    splits = []
    for key, inputs in groups.items():
        # A file that is left out is not recorded, so that an append takes it once it is named.
        if taken := [InputFiles(e.name, e.address, e.files) for e in inputs if e.name not in stray]:
            splits.append(Split(*key, parts[key], schema, inputs=taken, inferred=types))
    count, names = counted(len(stray), "file"), listed(sorted(stray))
    warning = f"Left out {count} that no metadata names, as stock does: {names}."
    return Source(splits, warnings=[warning] if stray else [])


def _unlisted(
    listings: Sequence[_MediaRows], media: Mapping[str, Input]
) -> tuple[list[Input], set[str]]:
    """The files of splits without any metadata, as a test set may be, and the names of the rest."""
    named = {name for listing in listings for row in listing.files for name in row}
    described = {media[name].key for name in named}
    whole = [each for each in media.values() if each.key not in described]
    return whole, media.keys() - named - {each.name for each in whole}


def _with_partitions(rows: _MediaRows, media: Mapping[str, Input]) -> _MediaRows:
    """A row has the values of the first file that it names."""
    values = [media[names[0]].partitions for names in rows.files]
    types = {key: one.type for own in values for key, one in own.items()}
    table, spec = rows.table, dict(rows.schema.spec)
    for name in (name for name in types if name not in rows.schema.spec):
        table = table.append_column(name, pa.array([own.get(name) for own in values], types[name]))
        spec[name] = spec_of(types[name])
    return rows._replace(schema=Schema(spec), table=table)


def _parts(
    listing: _MediaRows, schema: Schema, keys: Mapping[str, Key]
) -> Iterator[tuple[Key, Part]]:
    """A row belongs to the split of the first file that it names."""
    table = cast_table(listing.table, schema)
    rows: dict[Key, list[int]] = {}
    for row, names in enumerate(listing.files):
        if key := keys.get(names[0]):
            rows.setdefault(key, []).append(row)
    for key, chosen in rows.items():
        yield key, held_part(table.take(chosen), schema, listing.media)


def _refuse_lost_labels(groups: Groups, column: str) -> None:
    for inputs in groups.values():
        folders = dict.fromkeys(each.label or "." for each in inputs)
        if len(folders) > 1:
            raise HfxError(
                f"The folders {listed(folders)} give no labels. For that, at least two with "
                "different names must lie at one depth, and none at another. Move them, add a "
                f"metadata.csv, or go without labels: columns=[{column!r}] (--columns {column})."
            )


def _entry(builder: str) -> Format:
    suffixes = {suffix.lower() for suffix, its in BUILDER_BY_SUFFIX.items() if its == builder}
    caveat = "It guesses the types of metadata from its first rows, and splits from any name."
    return Format(
        builder,
        partial(_source, builder=builder),
        lambda *_: Description(builder.replace("folder", " folder"), caveat=caveat),
        suffix=f"({'|'.join(map(re.escape, sorted(suffixes)))})",
        has_partitions=True,
        is_media=True,
        options=("encoding", "csv_options"),
    )


FOLDERS = [_entry(builder) for builder in FOLDER_BUILDERS]
