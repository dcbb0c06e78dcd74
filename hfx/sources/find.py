"""Turn paths, folders and globs into the inputs that are the data, each with its format."""

import json
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fsspec.utils import glob_translate

from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.common.text import natural_order
from hfx.format.names import CARD, DICT, INFO, PRIVATE, STATE, exports_in
from hfx.format.patterns import builder_of
from hfx.format.snapshot import Snapshot
from hfx.sources.formats import Input, Rank
from hfx.sources.naming import SPLIT_WORDS
from hfx.sources.registry import FORMATS, format_named, format_of, sniff
from hfx.stores import is_url, open_store
from hfx.stores.base import File, Listing, Store
from hfx.stores.requests import without_credentials

_DESCRIPTIONS = {INFO, "dataset_infos.json", "config.json", "metadata.json"}
_NOTES = re.compile(r"(?i)(readme|licen[cs]e|checksums?|(md5|sha\d+)sums?)\b")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # The names that stock takes.
_SMALL = 1 << 20


def chosen(
    inputs: Sequence[Input], wanted: str | None, named: Collection[str]
) -> tuple[list[Input], list[Input]]:
    """The data, and if that is media, its metadata. `named` are the addresses given one by one."""
    known = [each for each in inputs if each.format]
    media = [e for e in known if FORMATS[e.format or ""].is_media and wanted in (None, e.format)]
    metadata = [each for each in known if posixpath.basename(each.name) in _METADATA]
    tables = [each for each in known if _rank(each) < Rank.LOOSE]
    if media and metadata and (wanted or len(tables) == len(metadata)):
        return media, metadata
    if wanted:
        return [each for each in known if each.format == wanted], []
    first = min(map(_rank, known), default=None)
    return [each for each in known if _rank(each) == first or each.address in named], []


def without_descriptions(singles: Sequence[Input], has_bundles: bool) -> list[Input]:
    has_others = has_bundles or any(
        _rank(each) is Rank.CORPUS and not each.path.lower().endswith(".json") for each in singles
    )
    return [
        replace(each, format=None) if _is_description(each, has_others) else each
        for each in singles
    ]


def taken_for(wanted: str, each: Input) -> Input:
    """With no file named for the wanted format, those with a vaguer suffix are taken for it."""
    base, entry = posixpath.basename(each.path), FORMATS[wanted]
    own = each.format or format_of(base)
    is_vague = own is None or FORMATS[own].rank > entry.rank
    is_aside = each.is_folder or re.match(r"(?i)[._]|readme|license|checksum", base)
    return replace(each, format=wanted) if is_vague and not (is_aside or entry.is_media) else each


def is_metadata(path: str) -> bool:
    """Whether a file seems to hold the labels of the media beside it."""
    return posixpath.basename(path).startswith("metadata.")


def _rank(each: Input) -> Rank:
    return FORMATS[each.format].rank if each.format else Rank.LOOSE


def _is_description(each: Input, has_others: bool) -> bool:
    """Whether a file is hidden, a note, or one JSON object among other files."""
    base = posixpath.basename(each.path)
    if base.startswith(".") or (_rank(each) is Rank.LOOSE and _NOTES.match(base)):
        return True
    if not base.lower().endswith(".json") or not (has_others or base.lower() in _DESCRIPTIONS):
        return False
    is_one_row = posixpath.splitext(base)[0].lower() in SPLIT_WORDS
    return not is_one_row and _is_one_object(each.files[0])


def _is_one_object(file: File) -> bool:
    try:
        return file.info.size < _SMALL and isinstance(json.loads(file.head(_SMALL)), dict)
    except (ValueError, RecursionError):
        return False


DELTA_LOG = "_delta_log"
# What a failed job has left, and the logs of tables, hold Parquet and JSON too.
_SPARK_FOLDERS = {"_temporary", "_spark_metadata", DELTA_LOG}


@dataclass
class Found:
    """The inputs that some paths mean, and the other files there."""

    inputs: list[Input] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    # The files that label the inputs, where those are media.
    metadata: list[Input] = field(default_factory=list)
    # The earlier exports among the skipped.
    exports: list[Input] = field(default_factory=list)
    # The one folder that was given, with all that it holds.
    only_folder: tuple[Store, Listing] | None = None
    root: str = ""

    @property
    def is_media_folder(self) -> bool:
        """Whether the inputs only label the images, audio or video beside them."""
        if not all(is_metadata(each.name) for each in self.inputs):
            return False
        return any((builder_of(name) or "").endswith("folder") for name in self.skipped)


def find(
    paths: Sequence[PathLike], wanted: str | None, access: Access, dest: Store | None
) -> Found:
    found, roots, wanted = Found(), [], format_named(wanted)
    one_by_one = set()
    _require_distinct(paths)
    for path in paths:
        folder, files, is_folder = _expand(os.fspath(path), access)
        roots.append(folder.address)
        if dest:
            files = _outside(dest, folder, files, is_folder)
        if not files:
            raise HfxError(
                f"There are no files at {open_store(path, access)}: it is missing or empty."
            )
        if is_folder and len(paths) == 1:
            found.only_folder = folder, files
        is_merged = is_folder and len(paths) > 1 and CARD in files and "" in exports_in(files)
        inputs = list(_shards(folder, files) if is_merged else _inputs(folder, files, is_folder))
        if len(files) == 1 and not is_folder:
            inputs = [
                replace(each, format=wanted or each.format or sniff(each.files[0]))
                for each in inputs
            ]
            one_by_one |= {each.address for each in inputs}
        elif wanted and not any(each.format == wanted for each in inputs):
            inputs = [taken_for(wanted, each) for each in inputs]
        found.inputs += inputs
    shared = posixpath.commonprefix([f"{root.rstrip('/')}/" for root in roots])
    found.root = shared.rpartition("/")[0]
    named = _named(found.inputs, found.root)
    found.inputs, found.metadata = chosen(named, wanted, one_by_one)
    taken = {each.name for each in (*found.inputs, *found.metadata)}
    found.skipped = [each.name for each in named if each.name not in taken]
    found.exports = [each for each in named if each.is_folder and not each.format]
    return found


def _require_distinct(paths: Sequence[PathLike]) -> None:
    """A web address is known by its path alone, since its query may be a signature."""
    seen: dict[str, str] = {}
    for url in (str(path) for path in paths if re.match(r"https?://", str(path))):
        if seen.setdefault(without_credentials(url), url) != url:
            raise HfxError(
                f"Several sources are {without_credentials(url)} and differ only after the '?'. "
                "Download them to files of different names, and convert those."
            )


def _named(inputs: Sequence[Input], root: str) -> list[Input]:
    """Each input once, in the order of the names that they have below `root`."""
    named = [
        replace(each, name=address.removeprefix(root).lstrip("/") or posixpath.basename(address))
        for address, each in {each.address: each for each in inputs}.items()
    ]
    return sorted(named, key=lambda each: natural_order(each.name))


def _expand(text: str, access: Access) -> tuple[Store, Listing, bool]:
    """A folder, the files in it that `text` means, and whether that is all of them.

    A path that exists is never taken for a glob.
    """
    whole = open_store(text, access)
    around, name = whole.at(".."), re.split(r"[/\\]", whole.url)[-1]
    with suppress(HfxError):  # Rights may end at the folder. Other faults show again below.
        if around.url != whole.url and (info := around.info(name)):
            return around, {name: info}, False
    if (files := whole.files()) or not re.search(r"[*?\[]", text):
        return whole, files, True
    text = text if is_url(text) else text.replace(os.sep, "/")
    start = text.rfind("/", 0, len(re.split(r"[*?\[]", text)[0])) + 1
    folder, pattern = open_store(text[:start] or ".", access), text[start:].rstrip("/")
    # What a matching folder holds is meant too.
    expression = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}")
    depth = pattern.count("/") + 1 if format_of(pattern) and "**" not in pattern else None
    matching = {name: info for name, info in folder.files(depth).items() if expression.match(name)}
    return folder, matching, False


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
    if is_folder and (DICT in files or {STATE, INFO} <= files.keys()):
        raise HfxError(f"{folder} is a save_to_disk directory. Use `hfx migrate` for it.")
    bundles = _bundles(files)
    members: dict[str, list[File]] = {path: [] for path in bundles}
    singles = []
    for name, info in files.items():
        pieces = name.split("/")
        above = ("/".join(pieces[:count]) for count in range(len(pieces)))
        if (owner := next((path for path in above if path in bundles), None)) is not None:
            members[owner].append(File(folder, name, info))
        elif not any(piece.startswith(".") or piece == "__MACOSX" for piece in pieces[:-1]):
            format = format_of(name) if _SPARK_FOLDERS.isdisjoint(pieces[:-1]) else None
            singles.append(Input(format, folder, name, [File(folder, name, info)]))
    yield from (Input(bundles[path], folder, path, own) for path, own in members.items() if own)
    yield from without_descriptions(singles, bool(bundles)) if len(files) > 1 else singles


def _bundles(files: Listing) -> dict[str, str | None]:
    """The folders that are one thing: those that a format claims, and earlier exports."""
    folders = map(posixpath.split, set(map(posixpath.dirname, files)))
    exports = dict.fromkeys(folder for folder, base in folders if folder and base == PRIVATE)
    return exports | {path: each.name for each in FORMATS.values() for path in each.folders(files)}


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
