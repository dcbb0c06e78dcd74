"""`hfx inspect`: what a path is, whether stock `load_dataset` reads it right, and what to run."""

import re
import shlex
from dataclasses import replace

from hfx import checking
from hfx.format import names
from hfx.format.layout import Layout
from hfx.inspecting import files, folders
from hfx.inspecting.report import Report
from hfx.options import Access
from hfx.sources.base import Source
from hfx.sources.files import Request, source_of
from hfx.sources.find import find
from hfx.sources.formats import format_of
from hfx.sources.saved import SavedDirectory, find_saved
from hfx.targets import open_target
from hfx.targets.base import CARD
from hfx.targets.secrets import without_credentials

_FOLDERS_ABOVE_A_SHARD = 2


def inspect(path: str, request: Request, access: Access) -> tuple[Report, Source | None]:
    """The report, and the rows as a source where the path has any."""
    target, quoted = open_target(path, access), shlex.quote(without_credentials(path))
    if whole := _dataset_around(target.local_path("") or path, access):
        report, source = inspect(whole, request, access)
        return replace(report, notes=[f"{target} is one of its files.", *report.notes]), source
    layout = Layout.read(target)
    if saved := SavedDirectory.find(target, layout.files):
        source = saved.source(names.DEFAULT_CONFIG)
        return folders.saved(saved, source, target, quoted), source
    if layout.marker and not layout.splits:
        return folders.unfinished(target), None
    if layout.manifest:
        problems = list(checking.disagreements(layout, layout.manifest))
        report = folders.export(layout, layout.manifest, problems, quoted)
        if problems:
            return report, None
        return report, source_of(find([path], request.format, access, None), request)
    if inside := find_saved(layout.files, target):
        return folders.of_saved(target, inside, quoted), None
    is_unknown_file = not (layout.files or request.format or format_of(path))
    if is_unknown_file and (other := files.left_to_stock(layout)):
        return other, None
    found = find([path], request.format, access, None)
    if not found.inputs and (inside := names.exports_in(layout.files)):
        return folders.of_exports(target, inside), None
    if (not found.inputs or found.is_media_folder) and (other := files.left_to_stock(layout)):
        return other, None
    source = source_of(found, request)
    return files.convertible(found, source, layout, quoted), source


def _dataset_around(path: str, access: Access) -> str | None:
    """The saved directory or export that `path` is a file of."""
    folder, name = _parted(path)
    is_saved = name.endswith(".arrow") or name in (names.DICT, names.STATE, names.INFO)
    if not (is_saved or names.is_shard(name)) or not open_target(folder, access).info(name):
        return None
    if is_saved:
        markers = map(open_target(folder, access).info, (names.DICT, names.STATE))
        return folder if any(markers) else None
    for _ in range(_FOLDERS_ABOVE_A_SHARD):
        around = open_target(folder := _parted(folder)[0], access)
        if Layout(around, {}, around.read(CARD)).marker:
            return folder
    return None


def _parted(path: str) -> tuple[str, str]:
    """Stops at the root of a disk, a bucket or a repository."""
    match = re.fullmatch(r"(hf://\w+/[^/]+/[^/]+.*?|(?!hf:).*?[^/\\])[/\\]([^/\\]+)", path)
    return (match[1], match[2]) if match else (path, "")
