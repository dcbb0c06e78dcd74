"""`hfx inspect`: what a path is, whether stock `load_dataset` reads it right, and what to run."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from hfx import checking, stock
from hfx.features.schema import Schema
from hfx.features.spec import Spec, describe
from hfx.format.arrange import difference_to_stock
from hfx.format.intent import intents_in
from hfx.format.layout import Layout
from hfx.format.manifest import Manifest
from hfx.options import Access
from hfx.sources.base import Reading, Source, Split
from hfx.sources.files import Request, source_of
from hfx.sources.find import Found, find
from hfx.sources.parquet import ParquetPart
from hfx.sources.rows import first_rows
from hfx.sources.saved import SavedDirectory, find_saved, name_in_parent
from hfx.summary import label
from hfx.targets import open_target
from hfx.targets.base import Target
from hfx.targets.secrets import without_credentials
from hfx.text import counted, listed, size

_LARGE_ROW_GROUP = 286 << 20  # The most that the Hub's viewer reads.
_KINDS = {"json": "JSON Lines corpus", "parquet": "Parquet dataset"}


@dataclass(frozen=True)
class SplitReport:
    name: str
    # None where all of it would have to be read to tell.
    rows: int | None
    files: int
    bytes: int
    features: dict[str, str]


@dataclass(frozen=True)
class Report:
    path: str
    kind: str
    splits: list[SplitReport]
    # Whether stock `load_dataset(path)` gives the right data; None where that is not sure.
    stock_reads_it: bool | None
    stock_detail: str
    next_command: str
    notes: list[str] = field(default_factory=list)


def inspect(path: str, request: Request, access: Access) -> tuple[Report, Source | None]:
    """The report, and the rows as a source where the path has any."""
    target, quoted = open_target(path, access), shlex.quote(without_credentials(path))
    layout = Layout.read(target)
    if saved := SavedDirectory.find(target, layout.files):
        source = saved.source("default")
        return _saved(saved, source, target, quoted), source
    if layout.marker and not layout.splits:
        detail = "An export to it was interrupted, and a load fails until that is finished."
        return Report(
            target.url, "unfinished export", [], False, detail, "the same call again"
        ), None
    if not layout.manifest and (inside := find_saved(layout.files, target)):
        kind = f"folder of {counted(len(inside), 'save_to_disk folder')}"
        command = f"hfx migrate --recursive {quoted}"
        return Report(
            target.url, kind, [], False, "It misreads them.", command, [listed(inside)]
        ), None
    found = find([path], request.format, access, None)
    if layout.manifest:
        problems = list(checking.disagreements(layout, layout.manifest))
        report = _export(layout, layout.manifest, problems, quoted)
        return report, None if problems else source_of(found, request)
    source = source_of(found, request)
    return _files(found, source, layout, quoted), source


def _saved(saved: SavedDirectory, source: Source, target: Target, quoted: str) -> Report:
    splits = [
        SplitReport(
            split.name,
            split.rows,
            len(stored.data),
            sum(file.info.size for file in stored.data),
            _features(split),
        )
        for split, stored in zip(source.splits, saved.splits, strict=True)
    ]
    notes = []
    if caches := saved.caches:
        total = size(sum(file.info.size for file in caches))
        notes.append(f"{counted(len(caches), 'cache-*.arrow file')} take {total}.")
    if saved.is_dict:
        kind, detail = "save_to_disk DatasetDict", "It gives no error, and can give wrong rows."
    else:
        kind, detail = "save_to_disk Dataset", "It refuses a folder with a state.json."
        if name_in_parent(target):
            quoted = shlex.quote(target.at("..").url)
    return Report(target.url, kind, splits, False, detail, f"hfx migrate {quoted}", notes)


def _export(layout: Layout, manifest: Manifest, problems: list[str], quoted: str) -> Report:
    target = layout.target
    splits = [
        SplitReport(
            label(split.key),
            layout.rows_of(split),
            len(split.shards),
            sum(shard.bytes for shard in split.shards),
            _described(layout.features_of(split)),
        )
        for split in layout.splits
    ]
    caveats = [*problems, *filter(None, map(difference_to_stock, manifest.splits))]
    caveats += stock.path_warnings(target)
    if not (target.local_path("") or stock.folder_call(target)):
        caveats.append("It cannot take this kind of folder, but hfx.load and the call below can.")
    notes = [f"Load it with: {stock.call_for(target, layout.splits)}"]
    if intents_in(layout):
        notes.append("An export to it is under way, or was interrupted. Running it again ends it.")
    detail = " ".join(caveats) or "It gives the rows and features that were saved."
    return Report(
        target.url, "hfx export", splits, not caveats, detail, f"hfx verify {quoted}", notes
    )


def _files(found: Found, source: Source, layout: Layout, quoted: str) -> Report:
    formats = {each.format or "" for each in found.inputs}
    kind = next((_KINDS[name] for name in formats if name in _KINDS), None)
    stored = {each.name: sum(file.info.size for file in each.files) for each in found.inputs}
    splits = [
        SplitReport(
            label(split.key),
            split.rows,
            len(split.parts),
            sum(stored.get(part.name, 0) for part in split.parts),
            _features(split),
        )
        for split in source.splits
    ]
    notes = [*source.notes, *source.warnings]
    reads: bool | None = False
    if "json" in formats:
        reads, detail = None, "It can fail on late keys, and it alters dates and mixed values."
        notes.append("The features come from the first rows. convert takes them from all rows.")
    elif "parquet" in formats:
        problems = _parquet_problems(source.splits, layout)
        reads, detail = not problems, " ".join(problems) or "It finds these splits and features."
    else:
        detail = "It fails on most such files, or drops steps without an error."
    kind = kind or f"arrays ({', '.join(sorted(formats))})"
    command = "none needed" if reads else f"hfx convert {quoted} DEST"
    return Report(layout.target.url, kind, splits, reads, detail, command, notes)


def _parquet_problems(splits: Sequence[Split], layout: Layout) -> list[str]:
    seen = {split.key: [shard.path for shard in split.shards] for split in layout.splits}
    problems = list(stock.path_warnings(layout.target))
    if not layout.files or not stock.folder_call(layout.target):
        problems.append('It needs load_dataset("parquet", data_files=...) for this path.')
    elif seen != {split.key: [part.name for part in split.parts] for split in splits}:
        problems.append("It would leave files out, merge splits, or read files in another order.")
    parts = [part for split in splits for part in split.parts if isinstance(part, ParquetPart)]
    if any(split.rows == 0 for split in splits) or any(0 in part.group_rows for part in parts):
        problems.append("It fails on a split or row group without rows.")
    if layout.is_inferred and len({part.schema for part in parts}) > 1:
        problems.append("The files differ in their features, and it forces the first one's on all.")
    if any(part.largest_group > _LARGE_ROW_GROUP for part in parts):
        problems.append("A row group is too large for streaming and for the Hub's viewer.")
    return problems


def _features(split: Split) -> dict[str, str]:
    if split.schema:
        return _described(split.schema.spec)
    reading = Reading(Schema({}), split.shape, batch_bytes=1 << 20)
    for part in split.parts[:3]:
        first_rows(part, reading)
    return _described(reading.schema.spec)


def _described(spec: Spec) -> dict[str, str]:
    return {name: describe(child) for name, child in spec.items()}
