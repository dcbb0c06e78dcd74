"""`hfx inspect`: what a path is, whether stock `load_dataset` reads it right, and what to run."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hfx.api.inspect import files, folders
from hfx.api.inspect.report import Report
from hfx.common.options import Access, PathLike
from hfx.format import names
from hfx.format.consistency import disagreements
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Source
from hfx.sources.entry import Request
from hfx.sources.files import source_of
from hfx.sources.find import find
from hfx.sources.registry import format_of
from hfx.sources.saved.directory import SavedDirectory, find_saved
from hfx.stores import open_store
from hfx.stores.base import CARD, OnDisk
from hfx.stores.secrets import without_credentials

_FOLDERS_ABOVE_A_SHARD = 2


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
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
) -> Report:
    """What a path is, whether stock `load_dataset` reads it correctly, and what to run next.

    The report prints as `hfx inspect` does. The arguments are those of `hfx.convert`.
    """
    options = {"rows": rows, "arrays": arrays, "field": field, "json_fields": json_fields}
    request = Request(format, pattern, split, None, options)
    return examine(path, request, Access(storage_options, token))[0]


def examine(given: PathLike, request: Request, access: Access) -> tuple[Report, Source | None]:
    """The report, and the rows as a source where the path has any."""
    store, path = open_store(given, access), os.fspath(given)
    quoted = shlex.quote(without_credentials(path))
    if whole := _dataset_around(store.url if isinstance(store, OnDisk) else path, access):
        report, source = examine(whole, request, access)
        return replace(report, notes=[f"{store} is one of its files.", *report.notes]), source
    snapshot = Snapshot.read(store)
    if saved := SavedDirectory.find(store, snapshot.files):
        source = saved.source(names.DEFAULT_CONFIG)
        return folders.saved(saved, source, store, quoted), source
    if snapshot.marker and not snapshot.splits:
        return folders.unfinished(store), None
    if snapshot.manifest:
        problems = list(disagreements(snapshot, snapshot.manifest))
        report = folders.export(snapshot, snapshot.manifest, problems, quoted)
        if problems:
            return report, None
        return report, source_of(find([path], request.format, access, None), request)
    if inside := find_saved(snapshot.files, store):
        return folders.of_saved(store, inside, quoted), None
    is_unknown_file = not (snapshot.files or request.format or format_of(path))
    if is_unknown_file and (other := files.left_to_stock(snapshot)):
        return other, None
    found = find([path], request.format, access, None)
    if not found.inputs and (inside := names.exports_in(snapshot.files)):
        return folders.of_exports(store, inside), None
    if (not found.inputs or found.is_media_folder) and (other := files.left_to_stock(snapshot)):
        return other, None
    source = source_of(found, request)
    return files.convertible(found, source, snapshot, quoted), source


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
        if Snapshot(around, {}, around.read(CARD)).marker:
            return folder
    return None


def _parted(path: str) -> tuple[str, str]:
    """Stops at the root of a disk, a bucket or a repository."""
    match = re.fullmatch(r"(hf://\w+/[^/]+/[^/]+.*?|(?!hf:).*?[^/\\])[/\\]([^/\\]+)", path)
    return (match[1], match[2]) if match else (path, "")
