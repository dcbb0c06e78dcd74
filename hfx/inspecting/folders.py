"""Reports on what `save_to_disk` and hfx write."""

import shlex
from collections.abc import Sequence

from hfx import stock
from hfx.format.arrange import difference_to_stock
from hfx.format.intent import intents_in
from hfx.format.layout import Layout
from hfx.format.manifest import Manifest
from hfx.inspecting.report import Report, SplitReport, described
from hfx.sources.base import Source
from hfx.sources.saved import SavedDirectory, name_in_parent
from hfx.summary import label
from hfx.targets.base import Target
from hfx.text import counted, listed, size


def saved(directory: SavedDirectory, source: Source, target: Target, quoted: str) -> Report:
    splits = [
        SplitReport(
            split.name,
            split.rows,
            len(stored.data),
            sum(file.info.size for file in stored.data),
            described(split.schema.spec if split.schema else {}),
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
        if name_in_parent(target):
            quoted = shlex.quote(target.at("..").url)
    return Report(target.url, kind, splits, False, detail, f"hfx migrate {quoted}", notes)


def export(layout: Layout, manifest: Manifest, problems: Sequence[str], quoted: str) -> Report:
    target = layout.target
    splits = [
        SplitReport(
            label(split.key),
            layout.rows_of(split),
            len(split.shards),
            sum(shard.bytes for shard in split.shards),
            described(layout.features_of(split)),
        )
        for split in layout.splits
    ]
    caveats = [f"{'; '.join(problems)}."] if problems else []
    caveats += [*filter(None, map(difference_to_stock, manifest.splits))]
    caveats += stock.path_warnings(target)
    if not (target.local_path("") or stock.folder_call(target)):
        caveats.append("It cannot take this kind of folder, but hfx.load and the call below can.")
    notes = [] if problems else [f"Load it with: {stock.call_for(target, layout.splits)}"]
    if intents_in(layout):
        notes.append("An export to it is under way, or was interrupted. Running it again ends it.")
    detail = " ".join(caveats) or "It gives the rows and features that were saved."
    command = f"hfx verify {quoted}"
    return Report(target.url, "hfx export", splits, not caveats, detail, command, notes)


def unfinished(target: Target) -> Report:
    detail = "An export to it was interrupted, and a load fails until that is finished."
    return Report(target.url, "unfinished export", [], False, detail, "the same call again")


def of_saved(target: Target, inside: Sequence[str], quoted: str) -> Report:
    kind = f"folder of {counted(len(inside), 'save_to_disk folder')}"
    command = f"hfx migrate --recursive {quoted}"
    return Report(target.url, kind, [], False, "It misreads them.", command, [listed(inside)])


def of_exports(target: Target, inside: Sequence[str]) -> Report:
    kind = f"folder of {counted(len(inside), 'hfx export')}"
    detail = "It needs the folder of one export."
    command = f"hfx inspect {shlex.quote(target.locate(inside[0]))}"
    return Report(target.url, kind, [], False, detail, command, [listed(inside)])
