"""A zip file as a folder to read from. Its members are inflated as they are read."""

import io
import os
import posixpath
import shutil
import struct
import tempfile
import weakref
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import pairwise
from threading import Lock
from typing import IO, Any, BinaryIO, NoReturn

from hfx.common.errors import HfxError, explained
from hfx.stores.base import File, FileInfo, Listing, Store
from hfx.stores.requests import RangeFile

# The start of a member's own header: its mark, and the lengths of its name and extra fields.
_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED, _UTF8 = 0x1, 0x800
_STEP = 1 << 20


class ZipStore(Store):
    """A folder in a zip file, which may itself be local, remote or in another zip file."""

    def __init__(self, file: File, prefix: str = "", archive: "_Archive | None" = None) -> None:
        self.file, self.prefix = file, prefix
        self.archive = archive or _Archive(file)
        self.url = f"{file}/{prefix}".rstrip("/")

    @property
    def address(self) -> str:
        return f"{self.file.address}/{self.prefix}".rstrip("/")

    def at(self, name: str) -> Store:
        path = posixpath.normpath(self.prefix + name)
        if path == "..":
            folder = posixpath.dirname(self.file.name)
            return self.file.folder.at(folder) if folder else self.file.folder
        return ZipStore(self.file, "" if path == "." else f"{path}/", self.archive)

    def files(self, depth: int | None = None) -> Listing:
        inside = (name for name in self.archive.members if name.startswith(self.prefix))
        names = (name.removeprefix(self.prefix) for name in inside)
        infos = {name: self.info(name) for name in names if not depth or name.count("/") < depth}
        return {name: info for name, info in infos.items() if info}

    def info(self, name: str) -> FileInfo | None:
        """A member keeps its version when the zip file is packed again."""
        if not (member := self.archive.members.get(self.prefix + name)):
            return None
        version = f"{member.CRC:08x} {member.file_size} {posixpath.basename(name)}"
        return FileInfo(member.file_size, version, version)

    def open(self, name: str) -> BinaryIO:
        return io.BufferedReader(_Member(self.archive, self.prefix + name))

    def read(self, name: str) -> bytes | None:
        if not self.info(name):
            return None
        with self.archive.errors_explained(self.prefix + name):
            return self.archive.inflating(self.prefix + name, at_once=True).read()

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self.archive.read_range(self.prefix + name, start, stop)

    def _read_only(self, *_: Any, **__: Any) -> NoReturn:
        raise HfxError(f"{self} can only be read.")

    create = copy = commit = remove = _read_only


def outermost(file: File) -> File:
    """The zip file that holds it, or else the file itself."""
    return outermost(file.folder.file) if isinstance(file.folder, ZipStore) else file


def path_of(file: File) -> str:
    """Its name in the folder of its outermost file, such as `images.zip/cat/1.png`."""
    if not isinstance(store := file.folder, ZipStore):
        return file.name
    return f"{path_of(store.file)}/{store.prefix}{file.name}"


def archives_of(files: Iterable[File]) -> dict[str, Store]:
    """The zip files that hold any of these, by their URL."""
    stores = {file.folder for file in files if isinstance(file.folder, ZipStore)}
    return {str(each.file): ZipStore(each.file, "", each.archive) for each in stores}


class _Archive:
    """The directory of a zip file, read once in each process. Any thread may read a member."""

    def __init__(self, file: File) -> None:
        self._file = file
        # By process, since a fork would share the position in the file.
        self._spools: dict[int, _Spool] = defaultdict(_Spool)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Archive, (self._file,)

    @cached_property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        self._file.refuse_lfs_pointer()
        with self._file.open() as stream, self.errors_explained():
            members = zipfile.ZipFile(stream).infolist()
        return {name: each for each in members if not (name := _name_of(each)).endswith("/")}

    def inflating(self, name: str, at_once: bool = False) -> IO[bytes]:
        """`ZipFile.open` would make all threads share one stream."""
        member = self.members[name]
        if member.flag_bits & _ENCRYPTED:
            raise HfxError(f"{self._file} needs a password. Unpack it, and convert the folder.")
        start, stop = member.header_offset, self._ends[member.header_offset]
        read = partial(self._file.folder.read_range, self._file.name)
        if at_once:
            stored: Any = io.BytesIO(read(start, stop))
        else:
            (stored := RangeFile(str(self._file), stop, read)).seek(start)
        mark, *lengths = _HEADER.unpack(stored.read(_HEADER.size))
        if mark != b"PK\3\4":
            raise zipfile.BadZipFile("its header is missing")
        stored.seek(sum(lengths), io.SEEK_CUR)
        return zipfile.ZipExtFile(stored, "r", member)  # type: ignore[return-value]

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Parquet and HDF5 are read out of order, so such a member is unpacked, once."""
        spool = self._spools[os.getpid()]
        with spool.lock, explained(tempfile.gettempdir()):
            if name not in spool.starts:
                end = spool.file.seek(0, io.SEEK_END)
                shutil.copyfileobj(_Member(self, name), spool.file, _STEP)
                spool.file.flush()
                spool.starts[name] = end
            spool.file.seek(spool.starts[name] + start)
            return spool.file.read(max(0, min(stop, self.members[name].file_size) - start))

    @contextmanager
    def errors_explained(self, name: str = "") -> Iterator[None]:
        where = f"{self._file}/{name}".rstrip("/")
        try:
            yield
        except HfxError:
            raise
        except NotImplementedError as error:
            raise HfxError(f"{where}: {error}. Unpack it, and convert the folder.") from error
        except Exception as error:  # Each codec has errors of its own.
            raise HfxError(f"{where} is cut short or damaged, or no zip file. ({error})") from error

    @cached_property
    def _ends(self) -> dict[int, int]:
        """By the start of each member, a place that it ends before."""
        starts = sorted({member.header_offset for member in self.members.values()})
        ends = dict(pairwise([*starts, self._file.info.size]))
        for member in self.members.values():  # A header takes at most two fields of 64 kB.
            start = member.header_offset
            ends[start] = min(ends[start], start + member.compress_size + (1 << 18))
        return ends


class _Spool:
    """A nameless temporary file that holds unpacked members, one after another."""

    def __init__(self) -> None:
        with explained(tempfile.gettempdir()):
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.lock, self.starts = Lock(), dict[str, int]()
        weakref.finalize(self, self.file.close)


class _Member(io.RawIOBase):
    """Inflates while it is read in order, and goes to the unpacked copy after a jump."""

    def __init__(self, archive: _Archive, name: str) -> None:
        self._archive, self._name, self._position = archive, name, 0
        self._stream: IO[bytes] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        size = self._archive.members[self._name].file_size
        position = offset + (0, self._position, size)[whence]
        if position != self._position:
            self._position, self._stream = position, None
        return position

    def readinto(self, buffer: Any) -> int:
        with self._archive.errors_explained(self._name):
            if not (self._position or self._stream):
                self._stream = self._archive.inflating(self._name)
            data = self._stream.read(len(buffer)) if self._stream else None
        if data is None:
            stop = self._position + len(buffer)
            data = self._archive.read_range(self._name, self._position, stop)
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)


def _name_of(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8:  # macOS and Linux write UTF-8 without saying so.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/") or "/"
