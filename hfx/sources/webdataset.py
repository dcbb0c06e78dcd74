"""WebDataset archives as an entry of the registry: the files that share a stem are a row."""

import io
import posixpath
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import IO, Any, cast

import pyarrow as pa
import xxhash

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data import compat
from hfx.data.build import TableBuilder
from hfx.data.compat import MEDIA_BY_EXTENSION, samples
from hfx.data.infer import Media, RowTypes
from hfx.data.spec import Spec
from hfx.sources.base import Batch, Part, ReadContext, Source, Split
from hfx.sources.formats import Description, Format, Groups, Input, Request
from hfx.sources.lines import ARCHIVE_ERRORS, COMPRESSED, inflated

_KEYS = ("__key__", "__url__")
_TABLES = {"csv", "tsv", "jsonl", "parquet"}
_STEP = 64 << 10


class _ArchivePart(Part):
    """One archive, read from its start to its end."""

    def __init__(self, each: Input) -> None:
        self._file, self.identity = each.file, each.file.identity
        self.name, self.files, self.weight = each.name, [each.file], each.file.info.size

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        builder, used = TableBuilder(types=cast("RowTypes | None", context.types) or RowTypes()), 0
        with inflated(self._file, _STEP) as (stream, raw):
            archive = _Archive(stream)
            whole = _whole(samples(self.name, archive.members()))
            rows = (_row(each, context.columns) for each in whole)
            try:
                for table in builder.tables(rows, context.batch_bytes):
                    yield Batch(table, raw.used - used, builder.types)
                    used = raw.used
                yield Batch(pa.table({}), 0, content=archive.digest.hexdigest())
            except (tarfile.TarError, *ARCHIVE_ERRORS) as error:
                reason = f"it is no tar archive, or is cut short or damaged. ({error})"
                raise HfxError(f"{self._file}{archive.place}: {reason}") from error
            except (ValueError, KeyError, ImportError) as error:
                raise HfxError(f"{self._file}{archive.place}: {error}") from error
            except HfxError as error:
                if context.pool.stop.is_set():
                    raise
                raise HfxError(f"{self._file}: {error}") from error


class _Archive(io.RawIOBase):
    """`tarfile` takes a damaged header, or the end of the bytes, for the end of the archive."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        # The bytes so far, and how many of them reach to the last that is not zero.
        self._size = self._filled = 0
        self.place, self.digest = "", xxhash.xxh3_128()

    def read(self, size: int = -1, /) -> bytes:
        data: bytes = self._stream.read(size)
        if filled := len(data.rstrip(b"\0")):
            self._filled = self._size + filled
        self._size += len(data)
        self.digest.update(data)
        return data

    def members(self) -> Iterator[tuple[str, IO[bytes]]]:
        with tarfile.open(fileobj=self, mode="r|", bufsize=_STEP) as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                self.place = f", at {member.name}"
                if member.isdir() or posixpath.basename(member.name).startswith((".", "__")):
                    continue
                if not (member.isfile() and (content := tar.extractfile(member))):
                    raise ValueError("it is a link. Pack it with tar -h --hard-dereference.")
                yield member.name, content
            while self.read(_STEP):
                pass
            if not self._filled <= tar.offset < self._size:
                raise tarfile.ReadError("it does not end where and as an archive does")


def _whole(samples: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Stock joins only neighbours, and ends a stem at its first dot. Refuse what that breaks."""
    keys, columns = set(), set[str]()
    for sample in samples:
        key, own = sample[_KEYS[0]], sample.keys() - _KEYS
        if own <= _TABLES:
            raise HfxError(f"it holds tables such as {key}.{min(own)}, not samples. Unpack it.")
        if key in keys:
            raise HfxError(
                f"the files of the sample {key!r} lie apart. Pack it again with tar --sort=name."
            )
        if not own <= columns and _has_dotted_stem(own, columns):
            raise _dotted(key, own | columns)
        keys.add(key)
        columns |= own
        yield sample
    if len(keys) == 1 and _has_dotted_stem(columns, set(), least=1):
        raise _dotted(keys.pop(), columns)


def _has_dotted_stem(own: set[str], earlier: set[str], least: int = 2) -> bool:
    """`a.left.jpg` is a column of `a`, but `a.v1.jpg` and `a.v2.jpg` may be two samples."""
    suffixes = defaultdict(set)
    for name in own:
        middle, _, suffix = re.sub(f"{COMPRESSED}$", "", name).rpartition(".")
        suffixes[middle].add(suffix)
    first, *others = suffixes.values()
    is_numbered = any(re.search(r"\d", middle) for middle in suffixes)
    if is_numbered and others and len(first) >= least and all(each == first for each in others):
        return True
    is_dotted = all("." in name for name in own) or all("." in name for name in earlier)
    return bool(earlier) and is_dotted and own.isdisjoint(earlier)


def _dotted(key: str, columns: Iterable[str]) -> HfxError:
    return HfxError(
        f"a stem ends at its first dot, so that {key!r} and its neighbours would get the columns "
        f"{listed(sorted(columns))}. Name the files of a sample with no dot in their stem."
    )


def _row(sample: dict[str, Any], columns: Sequence[str] | None) -> dict[str, Any]:
    names = [name for name in sample if name not in _KEYS and name in (columns or [name])]
    key = sample[_KEYS[0]]
    return {
        name: Media(spec, sample[name], f"{key}.{name}") if (spec := _media(name)) else sample[name]
        for name in (*names, *_KEYS)
    }


@lru_cache(1024)
def _media(column: str) -> Spec | None:
    media = MEDIA_BY_EXTENSION.get(column.rpartition(".")[2].lower())
    return compat.canonical({column: {"_type": media}})[column] if media else None


def _source(groups: Groups, request: Request) -> Source:
    parts = {key: list(map(_ArchivePart, inputs)) for key, inputs in groups.items()}
    return Source([Split(*key, own, None, RowTypes()) for key, own in parts.items()])


WEBDATASET = Format(
    "webdataset",
    _source,
    lambda *_: Description(
        "WebDataset",
        caveat="It takes the features from five samples, and an archive that is cut for whole.",
        notes=["The features come from the first rows. convert takes them from all rows."],
    ),
    aliases=("tar",),
    suffix=rf"\.(tar({COMPRESSED})?|tgz)",
    stock_builder="webdataset",
)
