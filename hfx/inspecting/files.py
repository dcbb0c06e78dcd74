"""Reports on the files of other tools."""

import json
import posixpath
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from hfx import compat, stock
from hfx.features.schema import Schema
from hfx.format.layout import Layout
from hfx.format.names import DEFAULT_CONFIG, DEFAULT_SPLIT, Key
from hfx.format.patterns import builder_of
from hfx.inspecting.report import Report, SplitReport, described
from hfx.parquet.read import open_parquet
from hfx.sources.base import Reading, Source, Split
from hfx.sources.find import Found
from hfx.sources.formats import is_metadata
from hfx.sources.parquet import ParquetPart
from hfx.sources.rows import first_rows
from hfx.summary import label
from hfx.text import listed

_LARGE_ROW_GROUP = 286 << 20  # The most that the Hub's viewer reads.
_SAMPLED_FILES = 3


def convertible(found: Found, source: Source, layout: Layout, quoted: str) -> Report:
    formats = {each.format or "" for each in found.inputs}
    stored = {each.name: sum(file.info.size for file in each.files) for each in found.inputs}
    bad_lines: list[bytes] = []
    splits = [
        SplitReport(
            label(split.key),
            split.rows,
            len(split.parts),
            sum(stored.get(part.name, 0) for part in split.parts),
            described(_sampled_schema(split, bad_lines).spec),
        )
        for split in source.splits
    ]
    notes, command = [*source.notes, *source.warnings], f"hfx convert {quoted} DEST"
    doubt = None
    if "json" in formats:
        kind, problems = "JSON Lines corpus", list(_file_problems("json", source.splits, layout))
        doubt = "It can fail on late keys, and it alters dates and mixed values."
        notes.append("The features come from the first rows. convert takes them from all rows.")
        for bad in map(json.loads, bad_lines[:1]):
            problems.append(f"{bad['file']}, line {bad['line']}: {bad['error']}.")
            command += " --on-error skip"
    elif "parquet" in formats:
        kind = "Parquet dataset"
        problems = list(_file_problems("parquet", source.splits, layout))
        problems += _parquet_problems(source.splits, layout)
    else:
        kind, problems = f"arrays ({', '.join(sorted(formats))})", []
        doubt = "It reads only HDF5 arrays of one length, and none of their attributes."
        if formats != {"hdf5"} or any("id" in split.features for split in splits):
            problems.append("It fails on most such files, or loses the episodes without an error.")
    if problems:
        return Report(layout.target.url, kind, splits, False, " ".join(problems), command, notes)
    if doubt:
        return Report(layout.target.url, kind, splits, None, doubt, command, notes)
    detail = "It finds these splits and features."
    return Report(layout.target.url, kind, splits, True, detail, "none needed", notes)


def left_to_stock(layout: Layout) -> Report | None:
    """Files that stock has a builder for and `hfx convert` does not, such as CSV or images."""
    target = layout.target
    sizes = {
        key: {path: layout.files[path].size for path in paths}
        for key, paths in _found_by_stock(layout).items()
    }
    name = posixpath.basename(target.address)
    if not layout.files and (info := target.at("..").info(name)):
        sizes = {(DEFAULT_CONFIG, DEFAULT_SPLIT): {name: info.size}}
    paths = [path for split in sizes.values() for path in split]
    builders = Counter(builder_of(path) for path in paths if not is_metadata(path))
    if not (builder := max(filter(None, builders), key=builders.__getitem__, default=None)):
        return None
    splits = [
        SplitReport(label(key), None, len(split), sum(split.values()), {})
        for key, split in sizes.items()
    ]
    if layout.files and (call := stock.folder_call(target)):
        reads, arguments = None, json.dumps(call[0])
        detail = f"It reads them with its {builder} builder, whose result hfx does not check."
    else:
        pattern = target.locate("**") if layout.files else target.url
        reads, arguments = False, f'"{builder}", data_files={json.dumps(pattern)}'
        detail = f"It needs load_dataset({arguments})."
    code = f'import datasets, hfx; print(hfx.save(datasets.load_dataset({arguments}), "DEST"))'
    command = f"python -c {shlex.quote(code)}"
    notes = ["hfx convert does not take this format. hfx.save takes what stock loads."]
    return Report(target.url, f"{builder} dataset", splits, reads, detail, command, notes)


def _found_by_stock(layout: Layout) -> dict[Key, list[str]]:
    named = {split.key: [shard.path for shard in split.shards] for split in layout.splits}
    return named or {(DEFAULT_CONFIG, name): paths for name, paths in layout.loose.items()}


def _file_problems(builder: str, splits: Sequence[Split], layout: Layout) -> Iterator[str]:
    yield from stock.path_warnings(layout.target)
    seen = {
        key: [path for path in paths if builder_of(path) == builder]
        for key, paths in _found_by_stock(layout).items()
    }
    if not layout.files or not stock.folder_call(layout.target):
        yield f'It needs load_dataset("{builder}", data_files=...) for this path.'
    elif seen != {split.key: [part.name for part in split.parts] for split in splits}:
        yield "It would leave files out, merge splits, or read files in another order."


def _parquet_problems(splits: Sequence[Split], layout: Layout) -> Iterator[str]:
    parts = [part for split in splits for part in split.parts if isinstance(part, ParquetPart)]
    if any(split.rows == 0 for split in splits) or any(0 in part.group_rows for part in parts):
        yield "It fails on a split or row group without rows."
    if layout.is_inferred and len({part.schema for part in parts}) > 1:
        yield "The files differ in their features, and it forces the first one's on all."
    if names := dict.fromkeys(name for part in parts for name in part.constants):
        yield f"It drops the columns that only the folders' names hold: {listed(names)}."
    if any(part.largest_group > _LARGE_ROW_GROUP for part in parts):
        yield "A row group is too large for streaming and for the Hub's viewer."
    for part in parts[:1]:
        with open_parquet(part.files[0]) as parquet:
            columns = list(parquet.schema_arrow)
        if unknown := [each.name for each in columns if not compat.leaf_spec(each.type)]:
            yield f"It has no feature for the type of {listed(unknown)}."


def _sampled_schema(split: Split, bad_lines: list[bytes]) -> Schema:
    if split.schema:
        return split.schema
    reading = Reading(Schema({}), split.shape, batch_bytes=1 << 20, reject=bad_lines.append)
    for part in split.parts[:_SAMPLED_FILES]:
        first_rows(part, reading)
    return reading.schema
