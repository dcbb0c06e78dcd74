"""Which files a call reads: expand paths, globs and zip files, and pass over companions."""

import json
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

from fsspec.utils import glob_translate

from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.common.text import natural_order
from hfx.common.threads import map_io
from hfx.format.names import CARD, DICT, INFO, PRIVATE, STATE, builder_of, exports_in
from hfx.format.snapshot import Snapshot
from hfx.sources.formats import Input
from hfx.sources.registry import FORMATS, format_named, format_of, sniff
from hfx.sources.zip import ZipStore
from hfx.stores import is_url, open_store
from hfx.stores.base import File, Listing, Store
from hfx.stores.requests import without_credentials

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # The names that stock takes.

# The companions of data, which are skipped: notes, documentation and code, and small indexes.
_NOTES = re.compile(
    r"(?i)(readme|licen[cs]e|checksums?|(md5|sha\d+)sums?)\b.*"
    r"|(copying|notice|citation|changelog|authors|makefile|requirements)(\.\w+)?"
    r"|_success|_(common_)?metadata|_(started|committed)_.*"
)
# Kaggle's example of an answer.
_SUBMISSION = re.compile(r"(?i)(^|/)(sample|gender)_?submission\.csv$")
_DOCUMENTS = re.compile(
    r"(?i)(\.(md|rst|bib|py|pyc|ipynb|sh|ya?ml|toml|cfg|ini|lock|idx|index|crc|md5|sha\d+)"
    r"|thumbs\.db|~|\.bak|:zone\.identifier)$"
)
_INDEX = re.compile(
    r"(?i)(dataset_|(?P<prefix>.*[._-]))?"
    r"(index|stats|statistics|summary|manifest"
    r"|(infos?|config|schema|meta|metadata|sizes|nshards)(?=\.json$))\.\w+"
)
_SMALL = 1 << 20
# What a failed job has left, and the log of a stream, hold Parquet and JSON too.
_SPARK_FOLDERS = {"_temporary", "_spark_metadata"}

# Tables whose log says which of their files count: its folder, a file in it, and their reader.
_LOGGED_TABLES = {
    "a Delta": ("_delta_log", ".+", "DeltaTable(path).to_pyarrow_dataset().scanner().to_reader()"),
    "an Iceberg": ("metadata", r"v?\d.*\.metadata\.json", "table.scan().to_arrow_batch_reader()"),
    "a Hudi": (".hoodie", ".+", "pyarrow.Table.from_batches(table.read_snapshot())"),
}
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass
class Found:
    """The inputs that some paths mean, and the other files there."""

    inputs: list[Input] = field(default_factory=list)
    # The files that label the inputs, where those are media.
    metadata: list[Input] = field(default_factory=list)
    # The names of all other files.
    skipped: list[str] = field(default_factory=list)
    # Those of them that may be data: media beside tables, and files of no known format.
    unread: list[Input] = field(default_factory=list)
    # Those of them that are earlier exports.
    exports: list[Input] = field(default_factory=list)
    # The one folder that was given, with all that it holds.
    only_folder: tuple[Store, Listing] | None = None
    root: str = ""

    @property
    def is_media_folder(self) -> bool:
        """Whether the inputs only label media of a kind that `convert` lacks, such as video."""
        if not all(is_metadata(each.name) for each in self.inputs):
            return False
        return any((builder_of(each.name) or "").endswith("folder") for each in self.unread)


def find(
    paths: Sequence[PathLike], wanted: str | None, access: Access, dest: Store | None
) -> Found:
    found, wanted = Found(), format_named(wanted)
    roots, everything, candidates = [], list[Input](), set[str]()
    searched: set[str] = set()
    _require_distinct(paths)
    for path in paths:
        folder, files, is_folder = _expand(os.fspath(path), access)
        roots.append(f"{folder.address.rstrip('/')}/")
        if dest:
            files = _outside(dest, folder, files, is_folder)
        if not files:
            raise HfxError(
                f"There are no files at {open_store(path, access)}: it is missing or empty."
            )
        refuse_logged_table(folder, files, is_folder, searched)
        if is_folder and len(paths) == 1:
            found.only_folder = folder, files
        is_merged = is_folder and len(paths) > 1 and CARD in files and "" in exports_in(files)
        inputs = list(_shards(folder, files) if is_merged else _inputs(folder, files, is_folder))
        is_single = len(files) == 1 and not is_folder
        inputs = _unzipped(inputs)
        if is_single and all(each.folder is folder for each in inputs):
            data = [replace(e, format=wanted or e.format or sniff(e.file)) for e in inputs]
        else:
            data = _without_companions(inputs, wanted)
        everything += [*inputs, *data]
        candidates |= {each.address for each in data}
    found.root = posixpath.commonprefix(roots).rpartition("/")[0]
    everything = _named(everything, found.root)
    data = _without_zipped_copies([each for each in everything if each.address in candidates])
    found.inputs, found.metadata = _chosen(data, wanted)
    taken = {each.name for each in (*found.inputs, *found.metadata)}
    found.skipped = [each.name for each in everything if each.name not in taken]
    found.unread = [each for each in data if each.name not in taken]
    found.exports = [each for each in everything if each.is_folder and not each.format]
    return found


def is_metadata(path: str) -> bool:
    """Whether a file seems to hold the labels of the media beside it."""
    return posixpath.basename(path).startswith("metadata.")


def refuse_logged_table(
    folder: Store, files: Listing, is_whole: bool, searched: set[str] | None = None
) -> None:
    """Refuse the files of a Delta, Iceberg or Hudi table. `searched` spares asking twice."""
    searched = set() if searched is None else searched
    paths = [folder.locate(name).replace(os.sep, "/") for name in files]
    for around in _folders_to_search(folder, files, is_whole):
        if around.url not in searched:
            searched.add(around.url)
            for log, _, _ in _LOGGED_TABLES.values():
                with suppress(HfxError):  # Rights may end at the source.
                    paths += [f"{around.url}/{log}/{name}" for name in around.at(log).files(1)]
    for kind, (log, entry, reader) in _LOGGED_TABLES.items():
        marker = re.compile(f"/{re.escape(log)}/{entry}$")
        for match in filter(None, map(marker.search, paths)):
            raise HfxError(
                f"{match.string[: match.start()]} is {kind} table, whose files also hold rows that "
                "were deleted or changed. Pass its own library's reader to hfx.save, as in "
                f"hfx.save({reader}, dest)."
            )


def _folders_to_search(folder: Store, files: Listing, is_whole: bool) -> Iterator[Store]:
    """Where a table's log may lie that the listing does not show."""
    names = [name for name in files if name.endswith(".parquet")]
    # Each look at a remote folder is a request. All three put a UUID into their files' names.
    is_likely = folder.is_local or any(map(_UUID.search, names))
    is_alone = len(files) == 1 and "=" not in folder.locate(next(iter(files)))
    if not names or (is_alone and not (is_likely or is_whole)):
        return
    if not is_whole:
        inner = {path for name in names for path in _folders_above(name)}
        yield from (folder.at(path) if path else folder for path in inner if "=" not in path)
    while is_likely or re.search(r"(=[^/]*|/data)/?$", folder.url):
        if (around := folder.at("..")).url == folder.url:
            return
        yield (folder := around)


def _folders_above(name: str) -> Iterator[str]:
    pieces = name.split("/")
    return ("/".join(pieces[:count]) for count in range(len(pieces)))


def _require_distinct(paths: Sequence[PathLike]) -> None:
    """A web address is known by its path alone, since its query may be a signature."""
    seen: dict[str, str] = {}
    for url in (str(path) for path in paths if re.match(r"https?://", str(path))):
        if seen.setdefault(without_credentials(url), url) != url:
            raise HfxError(
                f"Several sources are {without_credentials(url)} and differ only after the '?'. "
                "Download them to files of different names, and convert those."
            )


def _expand(text: str, access: Access) -> tuple[Store, Listing, bool]:
    """A folder, the files in it that `text` means, and whether that is all of them.

    A path that exists is never taken for a glob.
    """
    if file := _file_at(whole := _store_at(text, access)):
        return file.folder, {file.name: file.info}, False
    if (files := whole.files()) or not re.search(r"[*?\[]", text):
        return whole, files, True
    text = text if is_url(text) else text.replace(os.sep, "/")
    start = text.rfind("/", 0, len(re.split(r"[*?\[]", text)[0])) + 1
    folder, pattern = _store_at(text[:start] or ".", access), text[start:].rstrip("/")
    # What a matching folder holds is meant too.
    expression = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}")
    depth = pattern.count("/") + 1 if format_of(pattern) and "**" not in pattern else None
    matching = {name: info for name, info in folder.files(depth).items() if expression.match(name)}
    return folder, matching, False


def _store_at(text: str, access: Access) -> Store:
    """A path may lead into a zip file, as `archive.zip/train.csv` does."""
    match = re.fullmatch(r"(?i)([^?]*?\.zip)/([^?]*)", text)
    if match and (file := _file_at(open_store(match[1], access))):
        return ZipStore(file).at(match[2])
    return open_store(text, access)


def _file_at(place: Store) -> File | None:
    around, name = place.at(".."), re.split(r"[/\\]", place.url)[-1]
    with suppress(HfxError):  # Rights may end at the folder. Other faults show in its listing.
        if around.url != place.url and (info := around.info(name)):
            return File(around, name, info)
    return None


def _outside(dest: Store, folder: Store, files: Listing, is_folder: bool) -> Listing:
    root, output = folder.address.rstrip("/"), dest.address.rstrip("/")
    if root == output or (not is_folder and any(f"{root}/{name}" == output for name in files)):
        raise HfxError(
            f"The destination {dest} is where the source is, and convert never changes a source. "
            "Choose another folder; one inside it will do."
        )
    if not output.startswith(f"{root}/"):
        return files
    return {
        name: info for name, info in files.items() if not f"{root}/{name}".startswith(f"{output}/")
    }


def _inputs(folder: Store, files: Listing, is_folder: bool) -> Iterator[Input]:
    """Each file outside hidden folders, or the folder that it makes one dataset with."""
    if is_folder and (DICT in files or {STATE, INFO} <= files.keys()):
        raise HfxError(f"{folder} is a save_to_disk directory. Use `hfx migrate` for it.")
    folders = map(posixpath.split, set(map(posixpath.dirname, files)))
    formats: dict[str, str | None] = {path: None for path, base in folders if base == PRIVATE}
    formats.pop("", None)  # An earlier export has no format, unless it is the source itself.
    formats |= {path: each.name for each in FORMATS.values() for path in each.folders(files)}
    members: dict[str, list[File]] = {path: [] for path in formats}
    for name, info in files.items():
        if (owner := next((p for p in _folders_above(name) if p in formats), None)) is not None:
            members[owner].append(File(folder, name, info))
        elif not re.search(r"(^|/)(\.[^/]*|__MACOSX)/", name):
            yield Input(format_of(name), folder, name, [File(folder, name, info)])
    yield from (Input(formats[path], folder, path, own) for path, own in members.items() if own)


def _unzipped(inputs: Sequence[Input], depth: int = 2) -> list[Input]:
    """With the members of each zip file in its place. Kaggle also puts zip files into one."""

    def members(each: Input) -> list[Input]:
        files = (store := ZipStore(each.file)).files()
        refuse_logged_table(store, files, is_whole=True)
        inside = list(_inputs(store, files, is_folder=True))
        if any(member.is_folder and member.format == "zarr" for member in inside):
            return [replace(each, format="zarr")]
        if files and all(name.endswith(".npy") for name in files):
            return [replace(each, format="npz")]
        return _unzipped(inside, depth - 1)

    def is_zip(each: Input) -> bool:
        return each.path.lower().endswith(".zip") and not (each.format or _is_note(each))

    zipped = [each for each in inputs if depth and is_zip(each)]
    others = [each for each in inputs if not (depth and is_zip(each))]
    return [*others, *chain.from_iterable(map_io(members, zipped))]


def _without_zipped_copies(data: Sequence[Input]) -> list[Input]:
    """People unpack a zip file and leave it there."""
    sizes = {each.name: each.file.info.size for each in data}
    kept = []
    for each in data:
        twin = next((name for name in each.unzipped_names if name in sizes), None)
        if twin is None:
            kept.append(each)
        elif sizes[twin] != sizes[each.name]:
            raise HfxError(
                f"{twin} seems to be {each.name} unpacked, but differs from it. Name only the "
                "files that you want."
            )
    return kept


def _shards(folder: Store, files: Listing) -> Iterator[Input]:
    """Of an export that is to be merged with others. Only its card tells what its files are."""
    snapshot = Snapshot(folder, files, folder.read(CARD))
    if not snapshot.splits:
        raise HfxError(f"{folder} holds an export that was not finished. Run that call again.")
    for split in snapshot.splits:
        features = snapshot.card_features(split.card_config) if split.shards else None
        for path in (shard.path for shard in split.shards):
            shard = Input(format_of(path), folder, path, [snapshot.file(path)])
            yield replace(shard, key=split.key, features=features)


def _without_companions(inputs: Sequence[Input], wanted: str | None) -> list[Input]:
    """The files that may be data."""
    data = [each for each in inputs if not _is_note(each)]
    if wanted and not FORMATS[wanted].is_media and all(each.format != wanted for each in data):
        # No file is named for the format, so it is meant for those whose names say little.
        data = [replace(e, format=wanted) if e.format in (None, "text") else e for e in data]
    data = [each for each in data if each.format or not _DOCUMENTS.search(each.path)]
    if len(data) > 1:
        data = [each for each in data if not _SUBMISSION.search(each.path)]
    if wanted != "parquet":  # img2dataset lists the samples of each archive in a file beside it.
        indexes = {f"{e.path[:-4]}.parquet" for e in data if e.path.endswith(".tar")}
        data = [each for each in data if each.path not in indexes]
    others = [each for each in data if not _INDEX.fullmatch(posixpath.basename(each.path))]
    suffixes = {
        posixpath.splitext(each.path)[1].lower(): each.format for each in others if each.format
    }
    return [each for each in data if not (suffixes and _is_index(each, suffixes))]


def _is_note(each: Input) -> bool:
    """Whether it is hidden, a note such as a README, an earlier export, or left by Spark."""
    *folders, base = each.path.split("/")
    if each.is_folder:
        return each.format is None
    if base.startswith((".", "~$")) or not _SPARK_FOLDERS.isdisjoint(folders):
        return True
    return each.format in (None, "text") and bool(_NOTES.fullmatch(base))


def _is_index(each: Input, beside: dict[str, str]) -> bool:
    """Whether it is a small index or statistics. `beside` has the data's formats by suffix."""
    match = _INDEX.fullmatch(posixpath.basename(each.path))
    if not match or each.is_folder or each.file.info.size >= _SMALL:
        return False
    if each.path.lower().endswith(".json"):
        return (not match["prefix"] or ".json" not in beside) and _is_one_object(each.file)
    is_labels = any(FORMATS[name].is_media for name in beside.values())
    return not (match["prefix"] or is_labels or each.format in beside.values())


def _is_one_object(file: File) -> bool:
    try:
        return isinstance(json.loads(file.head()), dict)
    except (ValueError, RecursionError):
        return False


def _named(inputs: Sequence[Input], root: str) -> list[Input]:
    """The last at each address, in the order of the names that they have below `root`."""
    named = [
        replace(each, name=address.removeprefix(root).lstrip("/") or posixpath.basename(address))
        for address, each in {each.address: each for each in inputs}.items()
    ]
    return sorted(named, key=lambda each: natural_order(each.name))


def _chosen(data: Collection[Input], wanted: str | None) -> tuple[list[Input], list[Input]]:
    """The inputs, and if those are media, their metadata."""
    media = [each for each in data if each.format and FORMATS[each.format].is_media]
    tables = [each for each in data if each.format and not FORMATS[each.format].is_media]
    metadata = [each for each in tables if posixpath.basename(each.name) in _METADATA]
    if wanted:
        inputs = [each for each in data if each.format == wanted]
        return inputs, metadata if inputs and FORMATS[wanted].is_media else []
    return (media, metadata) if media and len(metadata) == len(tables) else (tables, [])
