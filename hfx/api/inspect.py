"""`hfx.inspect`: what lies at a path, whether `load_dataset` reads it, and how it compresses."""

import json
import os
import posixpath
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfx.api import stock
from hfx.common.errors import HfxError
from hfx.common.options import Access, Codec, PathLike
from hfx.common.progress import progress
from hfx.common.text import counted, listed, printable, shortened, size, table
from hfx.common.threads import CorePool
from hfx.data.schema import Schema
from hfx.data.spec import Spec, describe
from hfx.format import names
from hfx.format.manifest import Manifest
from hfx.format.names import DEFAULT_CONFIG, DEFAULT_SPLIT, Key, builder_of, label
from hfx.format.operations import difference_to_stock
from hfx.format.snapshot import Snapshot
from hfx.parquet.encode import Encoder
from hfx.parquet.join import Bytes, JoinedFile, RowGroup
from hfx.sources.base import ReadContext, Source, Split
from hfx.sources.columns import InputPart
from hfx.sources.csv.dialect import flag as csv_flag
from hfx.sources.files import source_of
from hfx.sources.find import Found, find, is_metadata
from hfx.sources.formats import Request
from hfx.sources.lines import NOT_UTF8
from hfx.sources.registry import FORMATS, format_of
from hfx.sources.rows import RowReader, Rows
from hfx.sources.saved import SavedDirectory, find_saved, name_in_parent
from hfx.stores import open_store
from hfx.stores.base import Store
from hfx.stores.requests import without_credentials

CODECS = [Codec("snappy", None), *(Codec("zstd", level) for level in (1, 3, 6, 9, 15))]
_SAMPLES, _SAMPLE_BYTES = 6, 4 << 20
_SAMPLED_FILES = 3
_FOLDERS_ABOVE_A_SHARD = 2


@dataclass(frozen=True)
class SplitReport:
    """The size and features of one split."""

    name: str
    # None where all of it would have to be read to tell.
    rows: int | None
    files: int
    bytes: int
    features: dict[str, str]


@dataclass(frozen=True, repr=False)
class Report:
    """What a path is, whether stock `load_dataset` reads it, and what to run next."""

    path: str
    kind: str
    splits: list[SplitReport]
    # Whether stock `load_dataset(path)` gives the right data; None where that is not sure.
    stock_reads_it: bool | None
    stock_detail: str
    next_command: str
    notes: list[str] = field(default_factory=list)
    # Of an export: it changes with the rows or features, as `Export.version` does.
    version: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """What the command line prints with --json."""
        return asdict(self)

    def __repr__(self) -> str:
        return printable("\n".join(self._lines()))

    def _lines(self) -> Iterator[str]:
        yield f"{self.path}: {self.kind}"
        if self.version:
            yield f"Version: {self.version}"
        if splits := self.splits:
            rows = [
                [s.name, "?" if s.rows is None else f"{s.rows:,}", f"{s.files:,}", size(s.bytes)]
                for s in splits
            ]
            yield from table([["split", "rows", "files", "size"], *shortened(rows)])
        sharing: dict[tuple[tuple[str, str], ...], list[str]] = {}
        for split in filter(lambda split: split.features, splits):
            sharing.setdefault(tuple(split.features.items()), []).append(split.name)
        for features, members in sharing.items():
            yield "Features:" if len(sharing) == 1 else f"Features of {listed(members)}:"
            for name, feature in features:
                yield f"  {name}: {feature}".replace("\n", "\\n")
        answer = {True: "Yes", False: "No", None: "Perhaps"}[self.stock_reads_it]
        yield f"Does stock load_dataset read it correctly? {answer}. {self.stock_detail}"
        yield from self.notes
        yield f"Next: {self.next_command}"


def inspect(
    path: PathLike,
    *,
    format: str | None = None,
    pattern: str | None = None,
    split: str | None = None,
    rows: str | None = None,
    arrays: Sequence[str] | None = None,
    field: str | None = None,
    json_fields: Sequence[str] | None = None,
    encoding: str | None = None,
    csv_options: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> Report:
    """What a path is, whether stock `load_dataset` reads it correctly, and what to run next.

    The report prints as `hfx inspect` does. The arguments are those of `hfx.convert`.
    """
    options: dict[str, Any] = {"rows": rows, "arrays": arrays, "field": field}
    options |= {"json_fields": json_fields, "encoding": encoding, "csv_options": csv_options}
    request = Request(format, pattern, split, None, options)
    return examine(path, request, Access(storage_options, token))[0]


def examine(given: PathLike, request: Request, access: Access) -> tuple[Report, Source | None]:
    """The report, and the rows as a source where the path has any."""
    store, path = open_store(given, access), os.fspath(given)
    quoted = shlex.quote(without_credentials(path))
    if whole := _dataset_around(store.url if store.is_local else path, access):
        report, source = examine(whole, request, access)
        return replace(report, notes=[f"{store} is one of its files.", *report.notes]), source
    snapshot = Snapshot.read(store)
    if saved := SavedDirectory.find(store, snapshot.files):
        source = saved.source(names.DEFAULT_CONFIG)
        return _of_saved_directory(saved, source, store, quoted), source
    if snapshot.marker and not snapshot.splits:
        return _of_unfinished(store), None
    if snapshot.manifest:
        problems = [
            each for split in snapshot.manifest.splits for each in snapshot.disagreements(split)
        ]
        report = _of_export(snapshot, snapshot.manifest, problems, quoted)
        if problems:
            return report, None
        return report, source_of(find([path], request.format, access, None), request)
    if inside := find_saved(snapshot.files, store):
        return _of_saved_directories(store, inside, quoted), None
    is_unknown_file = not (snapshot.files or request.format or format_of(path) or ".zip" in path)
    if is_unknown_file and (other := _left_to_stock(snapshot)):
        return other, None
    found = find([path], request.format, access, None)
    if not found.inputs and (inside := names.exports_in(snapshot.files)):
        return _of_exports(store, inside), None
    if (not found.inputs or found.is_media_folder) and (other := _left_to_stock(snapshot)):
        return other, None
    source = source_of(found, request)
    return _of_files(found, source, snapshot, quoted), source


def _dataset_around(path: str, access: Access) -> str | None:
    """The saved directory or export that `path` is a file of."""
    folder, name = _parted(path)
    is_saved = name.endswith(".arrow") or name in (names.DICT, names.STATE, names.INFO)
    if not (is_saved or names.is_shard(name)) or not open_store(folder, access).info(name):
        return None
    if is_saved:
        markers = map(open_store(folder, access).info, (names.DICT, names.STATE))
        return folder if any(markers) else None
    for _ in range(_FOLDERS_ABOVE_A_SHARD):
        around = open_store(folder := _parted(folder)[0], access)
        if Snapshot(around, {}, around.read(names.CARD)).marker:
            return folder
    return None


def _parted(path: str) -> tuple[str, str]:
    """Stops at the root of a disk, a bucket or a repository."""
    match = re.fullmatch(r"(hf://\w+/[^/]+/[^/]+.*?|(?!hf:).*?[^/\\])[/\\]([^/\\]+)", path)
    return (match[1], match[2]) if match else (path, "")


def _described(spec: Spec) -> dict[str, str]:
    return {name: describe(child) for name, child in spec.items()}


def _flags(read_options: Mapping[str, Any]) -> Iterator[str]:
    for name, given in read_options.items():
        if name == "csv_options":
            yield from starmap(csv_flag, given.items())
        else:
            yield f"--{name} {shlex.quote(given)}"


def _of_files(found: Found, source: Source, snapshot: Snapshot, quoted: str) -> Report:
    formats = {each.format or "" for each in found.inputs}
    bad_lines: list[bytes] = []
    splits = [
        SplitReport(
            label(split.key),
            split.rows,
            len(split.inputs),
            sum(each.size for each in split.inputs),
            _described(_sampled_schema(split, bad_lines).spec),
        )
        for split in source.splits
    ]
    entry, command = FORMATS[min(formats)], f"hfx convert {quoted} DEST"
    for split in source.splits[:1]:
        command += "".join(f" {flag}" for flag in _flags(split.details.read_options))
    own = [
        replace(split, parts=[p.whole if isinstance(p, InputPart) else p for p in split.parts])
        for split in source.splits
    ]
    kind, own_problems, caveat, own_notes = entry.describe(own, formats, snapshot)
    builder, notes = entry.stock_builder, [*source.notes, *source.warnings, *own_notes]
    problems = list(_file_problems(builder, source.splits, snapshot)) if builder else []
    problems += own_problems
    added = (p.partition for s in source.splits for p in s.parts if isinstance(p, InputPart))
    if names := dict.fromkeys(name for partition in added for name in partition):
        problems.append(f"It drops the columns that only the folders' names hold: {listed(names)}.")
    for bad in map(json.loads, bad_lines[:1]):
        problems.append(f"{bad['file']}, line {bad['line']}: {bad['error']}.")
        command += " --encoding ENCODING" if bad["error"] == NOT_UTF8 else " --on-error skip"
    if problems or caveat:
        reads, detail = (False, " ".join(problems)) if problems else (None, caveat or "")
    else:
        reads, detail, command = True, "It finds these splits and features.", "none needed"
    return Report(snapshot.store.url, kind, splits, reads, detail, command, notes)


def _left_to_stock(snapshot: Snapshot) -> Report | None:
    """Files that stock has a builder for and `hfx convert` does not, such as XML or video."""
    store = snapshot.store
    sizes = {
        key: {path: snapshot.files[path].size for path in paths}
        for key, paths in _found_by_stock(snapshot).items()
    }
    name = posixpath.basename(store.address)
    if not snapshot.files and (info := store.at("..").info(name)):
        sizes = {(DEFAULT_CONFIG, DEFAULT_SPLIT): {name: info.size}}
    paths = [path for split in sizes.values() for path in split]
    builders = Counter(builder_of(path) for path in paths if not is_metadata(path))
    if not (builder := max(filter(None, builders), key=builders.__getitem__, default=None)):
        return None
    splits = [
        SplitReport(label(key), None, len(split), sum(split.values()), {})
        for key, split in sizes.items()
    ]
    if snapshot.files and (call := stock.folder_call(store)):
        reads, arguments = None, json.dumps(call[0])
        detail = f"It reads them with its {builder} builder, whose result hfx does not check."
    else:
        pattern = store.locate("**") if snapshot.files else store.url
        reads, arguments = False, f'"{builder}", data_files={json.dumps(pattern)}'
        detail = f"It needs load_dataset({arguments})."
    code = f'import datasets, hfx; print(hfx.save(datasets.load_dataset({arguments}), "DEST"))'
    command = f"python -c {shlex.quote(code)}"
    notes = ["hfx convert does not take this format. hfx.save takes what stock loads."]
    return Report(store.url, f"{builder} dataset", splits, reads, detail, command, notes)


def _found_by_stock(snapshot: Snapshot) -> dict[Key, list[str]]:
    named = {split.key: [shard.path for shard in split.shards] for split in snapshot.splits}
    return named or {(DEFAULT_CONFIG, name): paths for name, paths in snapshot.loose.items()}


def _file_problems(builder: str, splits: Sequence[Split], snapshot: Snapshot) -> Iterator[str]:
    yield from stock.path_warnings(snapshot.store)
    seen = {
        key: [path for path in paths if builder_of(path) == builder]
        for key, paths in _found_by_stock(snapshot).items()
    }
    if not snapshot.files or not stock.folder_call(snapshot.store):
        yield f'It needs load_dataset("{builder}", data_files=...) for this path.'
    elif seen != {split.key: [part.name for part in split.parts] for split in splits}:
        yield "It would leave files out, merge splits, or read files in another order."


def _sampled_schema(split: Split, bad_lines: list[bytes]) -> Schema:
    context = ReadContext(split.schema or Schema({}), split.types, CorePool(), 1 << 20, True)
    for part in () if split.schema else split.parts[:_SAMPLED_FILES]:
        (reader := RowReader([part], context, reject=bad_lines.append)).sample()
        context = replace(context, schema=reader.schema, types=reader.types)
    return context.schema


def _of_saved_directory(
    directory: SavedDirectory, source: Source, store: Store, quoted: str
) -> Report:
    splits = [
        SplitReport(
            split.name,
            split.rows,
            len(stored.data),
            sum(file.info.size for file in stored.data),
            _described(split.schema.spec if split.schema else {}),
        )
        for split, stored in zip(source.splits, directory.splits, strict=True)
    ]
    notes = []
    if caches := directory.caches:
        total = size(sum(file.info.size for file in caches))
        notes.append(f"It also holds {counted(len(caches), 'cache-*.arrow file')} ({total}).")
    if directory.is_dict:
        kind, detail = "save_to_disk DatasetDict", "It gives no error, and can give wrong rows."
    else:
        kind, detail = "save_to_disk Dataset", "It refuses a folder with a state.json."
        if name_in_parent(store):
            quoted = shlex.quote(store.at("..").url)
    return Report(store.url, kind, splits, False, detail, f"hfx migrate {quoted}", notes)


def _of_export(
    snapshot: Snapshot, manifest: Manifest, problems: Sequence[str], quoted: str
) -> Report:
    store = snapshot.store
    splits = [
        SplitReport(
            label(split.key),
            snapshot.rows_of(split),
            len(split.shards),
            sum(shard.bytes for shard in split.shards),
            _described(snapshot.features_of(split)),
        )
        for split in snapshot.splits
    ]
    caveats = [f"{'; '.join(problems)}."] if problems else []
    caveats += [*filter(None, map(difference_to_stock, manifest.splits))]
    caveats += stock.path_warnings(store)
    if not (store.is_local or stock.folder_call(store)):
        caveats.append("It cannot take this kind of folder, but hfx.load and the call below can.")
    notes = [] if problems else [f"Load it with: {stock.call_for(store, snapshot.splits)}"]
    if snapshot.unfinished:
        notes.append("An export to it is under way, or was interrupted. Running it again ends it.")
    detail = " ".join(caveats) or "It gives the rows and features that were saved."
    command = f"hfx verify {quoted}"
    version = snapshot.version
    return Report(store.url, "hfx export", splits, not caveats, detail, command, notes, version)


def _of_unfinished(store: Store) -> Report:
    detail = "An export to it was interrupted, and a load fails until that is finished."
    return Report(store.url, "unfinished export", [], False, detail, "the same call again")


def _of_saved_directories(store: Store, inside: Sequence[str], quoted: str) -> Report:
    kind = f"folder of {counted(len(inside), 'save_to_disk folder')}"
    command = f"hfx migrate --recursive {quoted}"
    return Report(store.url, kind, [], False, "It misreads them.", command, [listed(inside)])


def _of_exports(store: Store, inside: Sequence[str]) -> Report:
    kind = f"folder of {counted(len(inside), 'hfx export')}"
    detail = "It needs the folder of one export."
    command = f"hfx inspect {shlex.quote(store.locate(inside[0]))}"
    return Report(store.url, kind, [], False, detail, command, [listed(inside)])


@dataclass(frozen=True)
class Projection:
    """For the whole source, with the times shared evenly among the cores."""

    compression: str
    compression_level: int | None
    bytes: int
    write_seconds: float
    read_seconds: float


def compare_compression(source: Source, cores: int) -> list[Projection]:
    samples = list(_samples(source))
    if not samples:
        raise HfxError("There are no rows to compare the codecs on.")
    total = sum(part.weight for split in source.splits for part in split.parts)
    scale = total / sum(weight for _, weight, _ in samples)
    projections = []
    sampled = sum(rows.table.nbytes for rows, _, _ in samples)
    with progress("Comparing codecs", sampled * len(CODECS)) as advance:
        for codec in CODECS:
            size, writing, reading = 0, sum(seconds for _, _, seconds in samples), 0.0
            for rows, _, _ in samples:
                start = time.perf_counter()
                group = Encoder(codec).encode(rows.table, rows.schema)
                middle = time.perf_counter()
                _read_back(group)
                writing, reading = writing + middle - start, reading + time.perf_counter() - middle
                size += group.page_bytes
                advance(rows.table.nbytes)
            seconds = (scale * spent / cores for spent in (writing, reading))
            projections.append(Projection(codec.name, codec.level, round(scale * size), *seconds))
    return projections


def _read_back(group: RowGroup) -> None:
    pieces: list[Bytes] = []
    file = JoinedFile(pieces.extend)
    file.add(group)
    file.finish()
    pq.ParquetFile(pa.BufferReader(b"".join(pieces))).read(use_threads=False)


def _samples(source: Source) -> Iterator[tuple[Rows, int, float]]:
    """Rows from places spread by weight, with the weight and the seconds that reading took."""
    places = [(split, part) for split in source.splits for part in split.parts if part.weight]
    ends = np.cumsum([part.weight for _, part in places])
    wanted = (np.arange(_SAMPLES) + 0.5) / _SAMPLES * ends[-1] if places else []
    seen = set()
    for position in wanted:
        split, part = places[index := int(np.searchsorted(ends, position))]
        start = int((part.rows or 0) * (1 - (ends[index] - position) / part.weight))
        if (index, start) in seen:
            continue
        seen.add((index, start))
        part = part.slice(start, part.rows) if part.rows else part
        context = ReadContext(split.schema or Schema({}), split.types, batch_bytes=_SAMPLE_BYTES)
        (first := RowReader([part.for_sampling()], context)).sample()  # A run learns types once.
        context = replace(context, schema=first.schema, types=first.types)
        began = time.perf_counter()
        rows = (reader := RowReader([part.for_sampling()], context)).sample()
        if rows and reader.weight:
            yield rows, reader.weight, time.perf_counter() - began
