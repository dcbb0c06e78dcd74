"""Reports on what `save_to_disk` and hfx write."""

import shlex
from collections.abc import Sequence

from hfx.api import stock
from hfx.api.inspect.report import Report, SplitReport, described
from hfx.common.text import counted, listed, size
from hfx.format.assignment import difference_to_stock
from hfx.format.intent import unfinished_in
from hfx.format.manifest import Manifest
from hfx.format.names import label
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Source
from hfx.sources.saved.directory import SavedDirectory, name_in_parent
from hfx.stores.base import OnDisk, Store


def saved(directory: SavedDirectory, source: Source, store: Store, quoted: str) -> Report:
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
        if name_in_parent(store):
            quoted = shlex.quote(store.at("..").url)
    return Report(store.url, kind, splits, False, detail, f"hfx migrate {quoted}", notes)


def export(snapshot: Snapshot, manifest: Manifest, problems: Sequence[str], quoted: str) -> Report:
    store = snapshot.store
    splits = [
        SplitReport(
            label(split.key),
            snapshot.rows_of(split),
            len(split.shards),
            sum(shard.bytes for shard in split.shards),
            described(snapshot.features_of(split)),
        )
        for split in snapshot.splits
    ]
    caveats = [f"{'; '.join(problems)}."] if problems else []
    caveats += [*filter(None, map(difference_to_stock, manifest.splits))]
    caveats += stock.path_warnings(store)
    if not (isinstance(store, OnDisk) or stock.folder_call(store)):
        caveats.append("It cannot take this kind of folder, but hfx.load and the call below can.")
    notes = [] if problems else [f"Load it with: {stock.call_for(store, snapshot.splits)}"]
    if unfinished_in(snapshot):
        notes.append("An export to it is under way, or was interrupted. Running it again ends it.")
    detail = " ".join(caveats) or "It gives the rows and features that were saved."
    command = f"hfx verify {quoted}"
    return Report(store.url, "hfx export", splits, not caveats, detail, command, notes)


def unfinished(store: Store) -> Report:
    detail = "An export to it was interrupted, and a load fails until that is finished."
    return Report(store.url, "unfinished export", [], False, detail, "the same call again")


def of_saved(store: Store, inside: Sequence[str], quoted: str) -> Report:
    kind = f"folder of {counted(len(inside), 'save_to_disk folder')}"
    command = f"hfx migrate --recursive {quoted}"
    return Report(store.url, kind, [], False, "It misreads them.", command, [listed(inside)])


def of_exports(store: Store, inside: Sequence[str]) -> Report:
    kind = f"folder of {counted(len(inside), 'hfx export')}"
    detail = "It needs the folder of one export."
    command = f"hfx inspect {shlex.quote(store.locate(inside[0]))}"
    return Report(store.url, kind, [], False, detail, command, [listed(inside)])
