"""Reports on the files of other tools."""

import json
import posixpath
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hfx.api import stock
from hfx.api.inspect.report import Report, SplitReport, described
from hfx.common.threads import CorePool
from hfx.data.schema import Schema
from hfx.format.names import DEFAULT_CONFIG, DEFAULT_SPLIT, Key, label
from hfx.format.patterns import builder_of
from hfx.format.snapshot import Snapshot
from hfx.sources.base import ReadContext, Source, Split
from hfx.sources.choice import is_metadata
from hfx.sources.find import Found
from hfx.sources.registry import FORMATS
from hfx.sources.rows import RowReader

_SAMPLED_FILES = 3


def convertible(found: Found, source: Source, snapshot: Snapshot, quoted: str) -> Report:
    formats = {each.format or "" for each in found.inputs}
    bad_lines: list[bytes] = []
    splits = [
        SplitReport(
            label(split.key),
            split.rows,
            len(split.inputs),
            sum(file.info.size for each in split.inputs for file in each.files),
            described(_sampled_schema(split, bad_lines).spec),
        )
        for split in source.splits
    ]
    entry, command = FORMATS[min(formats)], f"hfx convert {quoted} DEST"
    kind, own_problems, doubt, own_notes = entry.describe(source.splits, formats, snapshot)
    builder, notes = entry.stock_builder, [*source.notes, *source.warnings, *own_notes]
    problems = list(_file_problems(builder, source.splits, snapshot)) if builder else []
    problems += own_problems
    for bad in map(json.loads, bad_lines[:1]):
        problems.append(f"{bad['file']}, line {bad['line']}: {bad['error']}.")
        command += " --on-error skip"
    if problems or doubt:
        reads, detail = (False, " ".join(problems)) if problems else (None, doubt or "")
    else:
        reads, detail, command = True, "It finds these splits and features.", "none needed"
    return Report(snapshot.store.url, kind, splits, reads, detail, command, notes)


def left_to_stock(snapshot: Snapshot) -> Report | None:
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
