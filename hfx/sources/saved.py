"""Read a directory of `save_to_disk`, of any release. Nothing in it is unpickled."""

import json
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets.table import InMemoryTable, MemoryMappedTable, concat_tables

from hfx.common.errors import HfxError, explained
from hfx.common.progress import log
from hfx.common.text import fingerprint, size
from hfx.data import compat
from hfx.data.schema import Schema, schema_of
from hfx.data.spec import modernize
from hfx.format import names
from hfx.format.manifest import is_inside
from hfx.format.names import DICT, INFO, STATE
from hfx.reader.opening import SavedState
from hfx.reader.stored import cache_folder, version_of
from hfx.sources.arrow import SharedTable, TablePart, as_indices, require_valid
from hfx.sources.base import Batch, Part, ReadContext, Source, Split, about_of
from hfx.sources.media import MediaFiles
from hfx.stores.base import LFS_POINTER, File, FileInfo, Listing, Locks, Store
from hfx.stores.local import LocalStore

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@dataclass(frozen=True)
class SavedSplit:
    """The files of one saved dataset."""

    name: str
    state: File
    info: File | None
    data: list[File]
    indices: list[File]
    # Files that the state names and that are not there.
    missing: list[str]
    # What the state says, and whether it is that of a DatasetDict's member.
    content: dict[str, Any]
    in_dict: bool

    @property
    def arrow_files(self) -> list[File]:
        return [*self.data, *self.indices]

    @property
    def files(self) -> list[File]:
        return [self.state, *filter(None, [self.info]), *self.arrow_files]

    def open(self, config: str, name: str) -> tuple[Split, dict[str, Any]]:
        schema, state = self.described()
        parts = _parts_of(self, schema) if self.data else []
        details = (state if name == self.name else replace(state, split=name)).details
        details = replace(details, is_migrated=True)
        return Split(config, name, parts, schema, details=details), state.info

    def described(self) -> tuple[Schema, SavedState]:
        """Checks that the files are there, end as they should, and belong together."""
        if self.missing:
            raise HfxError(
                f"{self.missing[0]} is missing, and {self.state} names it. Restore it from a "
                "copy, or save the dataset again."
            )
        info = _read_json(self.info) if self.info else {}
        arrow = [_read_schema(file) for file in self.arrow_files]
        for file, other in zip(self.data, arrow, strict=False):
            if not other.equals(arrow[0]):
                raise HfxError(
                    f"{file} has other columns than {self.data[0]}. Restore it from a copy."
                )
        try:
            described = modernize(info["features"]) if info.get("features") else None
        except (TypeError, KeyError, AttributeError, IndexError) as error:
            raise HfxError(f"The features in {self.info} are invalid. Restore it.") from error
        state = SavedState.of_files(self.content, info, self.in_dict)
        if not self.data:  # Some releases write no file for a split without rows.
            return Schema(compat.canonical(described or {})), state
        return schema_of(arrow[0], described), state


class SavedDirectory:
    """A saved Dataset or DatasetDict, known from its listing and states alone."""

    def __init__(self, folder: Store, files: Listing) -> None:
        self._folder, self._listing = folder, files
        if DICT in files and STATE in files and is_state(self._file(STATE)):
            raise HfxError(
                f"{folder} holds both a saved Dataset ({STATE}) and a saved DatasetDict ({DICT}). "
                "Move one of them to a folder of its own."
            )
        self.is_dict = DICT in files
        self.marker = self._file(DICT if self.is_dict else STATE)
        if self.is_dict:
            self.splits = [self._split(name) for name in _split_names(self.marker)]
        else:
            self.splits = [self._split("")]

    @classmethod
    def find(cls, folder: Store, files: Listing) -> "SavedDirectory | None":
        return cls(folder, files) if DICT in files or STATE in files else None

    @property
    def files(self) -> list[File]:
        """What belongs to it, in the order of removal: first what makes it look loadable."""
        states = [split.state for split in self.splits]
        rest = [file for split in self.splits for file in split.files]
        return list({file.name: file for file in (self.marker, *states, *rest)}.values())

    @property
    def caches(self) -> list[File]:
        return caches_beside([file.name for file in self.files], self._folder, self._listing)

    def source(self, config: str, split: str | None = None, skip: Collection[str] = ()) -> Source:
        if self.is_dict and split is not None:
            raise HfxError(f"{self._folder} holds a DatasetDict, which names its own splits.")
        opened = [
            saved.open(config, split or saved.name)
            for saved in self.splits
            if saved.name not in skip
        ]
        return Source(
            [each for each, _ in opened],
            whole_configs=frozenset([config] if self.is_dict else []),
            is_unnamed=not self.is_dict and split is None,
            about={config: about_of(info for _, info in opened)},
            stored_bytes=sum(file.info.size for file in self.files),
        )

    def require_own_files(self) -> None:
        """Removing a file behind a linked folder would reach outside the directory."""
        root = f"{self._folder.address.rstrip('/')}/"
        for split in self.splits:
            for inner in {posixpath.dirname(file.name) for file in split.files} - {""}:
                if not self._folder.at(inner).address.startswith(root):
                    raise HfxError(
                        f"{self._folder.locate(inner)} is a link to a folder elsewhere, which hfx "
                        "will not empty. Write to another destination (--to)."
                    )

    def _split(self, folder: str) -> SavedSplit:
        if (path := posixpath.join(folder, STATE)) not in self._listing:
            raise HfxError(
                f"{self._folder.locate(path)} is missing, and {self.marker} names that split. "
                "Restore it from a copy, or save the dataset again."
            )
        state_file = self._file(path)
        state = _read_json(state_file)
        data, indices = (
            [posixpath.join(folder, name) for name in _file_names(state, key, state_file)]
            for key in ("_data_files", "_indices_data_files")
        )
        info = posixpath.join(folder, INFO)
        return SavedSplit(
            folder or names.own_split(state.get("_split")),
            state_file,
            self._file(info) if info in self._listing else None,
            [self._file(name) for name in data if name in self._listing],
            [self._file(name) for name in indices if name in self._listing],
            [self._folder.locate(name) for name in data + indices if name not in self._listing],
            state,
            self.is_dict,
        )

    def _file(self, name: str) -> File:
        return File(self._folder, name, self._listing[name])


def caches_beside(own: Collection[str], folder: Store, files: Listing) -> list[File]:
    """What `map` and `filter` left in the folders of a saved directory's `own` files."""
    folders = {posixpath.dirname(name) for name in own if posixpath.basename(name) == STATE}
    return [
        File(folder, name, files[name])
        for name in sorted(files.keys() - own)
        if posixpath.dirname(name) in folders
        and re.fullmatch(r"cache-.*\.arrow", posixpath.basename(name))
    ]


def is_state(file: File) -> bool:
    """Whether a `state.json` is a dataset's. Other programs use that name too."""
    head = file.head(1 << 16)
    return b"_data_files" in head or b'"_fingerprint"' in head or head.startswith(LFS_POINTER)


def name_in_parent(folder: Store) -> str | None:
    """The split that `folder` is, if it lies in a saved DatasetDict."""
    around, name = folder.at(".."), posixpath.basename(folder.url.replace("\\", "/"))
    try:
        info = around.info(DICT) if around.url != folder.url else None
        return name if info and name in _split_names(File(around, DICT, info)) else None
    except HfxError:  # Rights may end at the folder.
        return None


def find_saved(files: Listing, folder: Store) -> list[str]:
    """The saved directories in a listing. The splits of a DatasetDict do not count."""
    visible = [name for name in files if not re.search(r"(^|/)\.[^/]*/", name)]
    dicts = {posixpath.dirname(name) for name in visible if posixpath.basename(name) == DICT}
    states = {posixpath.dirname(n): n for n in visible if posixpath.basename(n) == STATE}
    singles = {
        inner
        for inner, name in states.items()
        if not (inner and posixpath.dirname(inner) in dicts and name_in_parent(folder.at(inner)))
        if posixpath.join(inner, INFO) in files or is_state(File(folder, name, files[name]))
    }
    return sorted(dicts | singles)


def _read_json(file: File) -> dict[str, Any]:
    try:
        content = json.loads(file.head())
    except ValueError as error:
        file.refuse_lfs_pointer()
        raise HfxError(f"{file} is not valid JSON. Restore it from a copy. ({error})") from error
    if not isinstance(content, dict):
        raise HfxError(f"{file} was not written by save_to_disk. Restore it from a copy.")
    return content


def _split_names(marker: File) -> list[str]:
    listed = _read_json(marker).get("splits")
    if not listed or not isinstance(listed, list):
        raise HfxError(f"{marker} names no splits. Restore it from a copy.")
    return list(dict.fromkeys(_inside(name, marker) for name in listed))


def _file_names(state: dict[str, Any], key: str, file: File) -> list[str]:
    if "_data_files" not in state:
        raise HfxError(
            f"{file} was not written by save_to_disk, and load_dataset refuses every folder that "
            "holds a file of that name. Rename it, or choose another folder."
        )
    entries = state.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise HfxError(f"{key} in {file} is not a list of files. Restore it from a copy.")
    if any(entry.get("skip") or entry.get("take", -1) != -1 for entry in entries):
        raise HfxError(f"{file} names a part of a file. Save the dataset again.")
    return [_inside(entry.get("filename"), file) for entry in entries]


def _inside(name: object, file: File) -> str:
    if not isinstance(name, str) or not is_inside(name):
        raise HfxError(
            f"{file} names {name!r}, which is outside its directory. Copy that into the "
            "directory, and correct the name."
        )
    return name


# Rows


def _read_schema(file: File) -> pa.Schema:
    """Also checks the end: a stream cut between two batches reads without an error."""
    file.refuse_lfs_pointer()
    with file.open() as stream, _damage_explained(file):
        stream.seek(max(0, file.info.size - len(_END_OF_STREAM)))
        if stream.read(len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise pa.ArrowInvalid("it does not end as an Arrow stream does")
        stream.seek(0)
        return pa.ipc.open_stream(stream).schema


def _parts_of(split: SavedSplit, schema: Schema) -> list[Part]:
    first = split.data[0]
    media = MediaFiles(first.folder, subfolder=posixpath.dirname(first.name))
    if split.indices:
        return [(_indexed_part if first.folder.is_local else _FetchedPart)(split, schema, media)]
    if not first.folder.is_local:
        return [_StreamedPart(file, schema, media) for file in split.data]
    tables = [SharedTable(partial(_table_of, [file]), [file]) for file in split.data]
    return [
        TablePart(table, schema, range(table.batches.rows), media, file.name, from_files=True)
        for file, table in zip(split.data, tables, strict=True)
    ]


def _indexed_part(split: SavedSplit, schema: Schema, media: MediaFiles) -> Part:
    data, indices = split.data, split.indices
    table = SharedTable(partial(_table_of, data, validate=True), split.arrow_files)
    chosen = as_indices(_table_of(indices, validate=True).column(0))
    if len(chosen) and not 0 <= chosen.min() <= chosen.max() < table.batches.rows:
        raise HfxError(f"{indices[0]} names rows that {data[0]} lacks. Restore both from a copy.")
    return TablePart(table, schema, chosen, media, data[0].name, from_files=True)


def _table_of(files: Sequence[File], validate: bool = False) -> pa.Table:
    """Maps the files into memory."""
    tables = []
    for file in files:
        with _damage_explained(file), pa.memory_map(file.local_path) as stream:
            tables.append(pa.ipc.open_stream(stream).read_all())
            _require_all_read(stream.tell(), file)
            tables[-1].validate()
        for batch in tables[-1].to_batches() if validate else ():
            require_valid(batch, file)
    return pa.concat_tables(tables)


class _StreamedPart(Part):
    """A remote file, read from its start to its end."""

    def __init__(self, file: File, schema: Schema, media: MediaFiles) -> None:
        self._file, self._schema, self._media = file, schema, media
        self.name, self.files, self.weight = file.name, [file], file.info.size
        self.identity = None if schema.has_media else file.identity

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        return self._media.embedded(self._batches(), self._schema, context)

    def _batches(self) -> Iterator[Batch]:
        with self._file.open() as stream, _damage_explained(self._file):
            position = 0
            for batch in pa.ipc.open_stream(stream):
                require_valid(batch, self._file)
                yield Batch(pa.Table.from_batches([batch]), stream.tell() - position)
                position = stream.tell()
            _require_all_read(stream.tell(), self._file)


class _FetchedPart(Part):
    """A remote table of `datasets` 1.6 or older whose rows are picked by index.

    Any row may come next, so this one table is copied to a temporary file.
    """

    def __init__(self, split: SavedSplit, schema: Schema, media: MediaFiles) -> None:
        self._split, self._schema, self._media = split, schema, media
        self.name, self.files = split.data[0].name, split.arrow_files
        self.weight = sum(file.info.size for file in split.data)

    def for_sampling(self) -> Part:
        return _StreamedPart(self.files[0], self._schema, self._media)

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            local = _copied(self._split, Path(scratch), _fetch)
            yield from _indexed_part(local, self._schema, self._media).batches(context)


def _copied(split: SavedSplit, folder: Path, copy: Callable[[File, Path], None]) -> SavedSplit:
    """The split with its Arrow files in a local folder."""
    copies = []
    for number, file in enumerate(split.arrow_files):
        copy(file, path := folder / f"data-{number:05d}.arrow")
        copies.append(File(LocalStore(folder), path.name, FileInfo(file.info.size, "", "")))
    return replace(split, data=copies[: len(split.data)], indices=copies[len(split.data) :])


def _fetch(file: File, path: Path) -> None:
    with file.open() as stream, explained(path), path.open("wb") as copy:
        shutil.copyfileobj(stream, copy, 1 << 24)


def _require_all_read(position: int, file: File) -> None:
    if position != file.info.size:
        raise pa.ArrowInvalid(f"its rows end at byte {position:,} of {file.info.size:,}")


@contextmanager
def _damage_explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise HfxError(
            f"{file} is cut short or damaged. Restore it from a copy, or save the dataset again. "
            f"({error})"
        ) from error


# Opening as a Dataset


def tables_of(split: SavedSplit, schema: Schema) -> tuple[Any, Any | None]:
    """Its rows, and the indices that choose among them."""
    if not split.data:
        return InMemoryTable(pa.Table.from_batches([], schema.features.arrow_schema)), None
    if not split.state.folder.is_local:
        split = _downloaded(split)
    _parts_of(split, schema)  # Refuses damaged files.
    indices = _mapped(split.indices) if split.indices else None
    return _mapped(split.data).cast(schema.features.arrow_schema), indices


def fingerprint_of(split: SavedSplit) -> str:
    """The saved one, under which `map` has cached, unless stock reads other rows than hfx."""
    saved = split.content.get("_fingerprint")
    if isinstance(saved, str) and not split.indices:
        return saved
    return fingerprint([version_of(file) for file in split.files])


def _mapped(files: list[File]) -> Any:
    return concat_tables([MemoryMappedTable.from_file(file.local_path) for file in files])


def _downloaded(split: SavedSplit) -> SavedSplit:
    """An Arrow stream has no index, so its rows cannot be read on demand."""
    folder = cache_folder(fingerprint([version_of(file) for file in split.arrow_files]))
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with Locks(folder).held("downloading.lock"):
            return _copied(split, folder, _fetch_once)


def _fetch_once(file: File, path: Path) -> None:
    if path.exists():
        return
    log.warning(
        "Downloading %s (%s) to %s. After `hfx migrate`, rows are read on demand instead.",
        *(file, size(file.info.size), path),
    )
    draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")  # A mount may have no locks.
    try:
        _fetch(file, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
