"""Know the files that a split was converted from, whatever they are called by now."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint, listed
from hfx.common.threads import map_io
from hfx.format.manifest import InputRecord, SplitRecord, checksum
from hfx.format.names import is_shard
from hfx.stores.base import File

# Files that differ within so many bytes need not be inflated any further to be told apart.
_START = 4096
_COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


@dataclass(frozen=True, eq=False)
class InputFiles:
    """One input: a file, or the files of a folder that is one dataset."""

    name: str
    address: str
    files: Sequence[File]
    # For a format that may be compressed: the digest of a file's inflated bytes, up to a limit.
    digest: Callable[[File, int | None], str] | None = None
    # Also true of the members of a local zip file.
    is_local: bool = False

    def listed(self) -> InputRecord:
        """Its record without the content, which costs little."""
        return InputRecord(self.name, self.size, self.place, self.version, start=self.start)

    def record(self) -> InputRecord:
        """With the digest of its stored bytes. Reading its rows may give a better one."""
        return replace(self.listed(), content=self.stored_content)

    @property
    def size(self) -> int:
        return sum(file.info.size for file in self.files)

    @cached_property
    def place(self) -> str:
        return fingerprint(self.address)

    @property
    def places(self) -> Iterator[str]:
        """A file that was compressed or unpacked since is still in its place."""
        yield self.place
        stem = self.address.removesuffix(_compression(self.address))
        for suffix in ("", *_COMPRESSIONS) if self.digest else ():
            yield fingerprint(stem + suffix)

    @property
    def version(self) -> str:
        return fingerprint([file.info.version or file.info.stamp for file in self._sorted])

    @cached_property
    def start(self) -> str:
        with suppress(HfxError):  # Reading its rows tells better what is wrong.
            return fingerprint(self.digest(self.files[0], _START)) if self.digest else ""
        return ""

    @cached_property
    def stored_content(self) -> str:
        return fingerprint(list(map(self._stored_digest, self._sorted)))

    def inflated_content(self, limit: int | None = None) -> str:
        return fingerprint([self.digest(self.files[0], limit)]) if self.digest else ""

    def _stored_digest(self, file: File) -> str:
        """A remote file is not fetched for this: its store's version stands for the bytes."""
        if not (self.is_local or file.folder.is_local):
            return file.info.version or file.info.stamp
        with file.open() as stream:
            return checksum(stream)

    @property
    def _sorted(self) -> list[File]:
        return sorted(self.files, key=lambda file: file.name)


def with_digest(record: InputRecord, digest: str) -> InputRecord:
    """`digest` is that of the file's bytes after decompression."""
    return replace(record, content=fingerprint([digest]))


def overlap(some: Iterable[InputRecord], others: Iterable[InputRecord]) -> bool:
    """Whether two calls may have converted the same file."""
    marks = {mark for each in some for mark in (each.place, each.content) if mark}
    return any(each.place in marks or each.content in marks for each in others)


def not_among(inputs: Sequence[InputFiles], split: SplitRecord) -> list[InputRecord]:
    """The split's inputs that are neither in the place of one of these, nor have its content."""
    places = {place for each in inputs for place in each.places}
    elsewhere = [record for record in split.details.inputs if record.place not in places]
    records = split.details.inputs if elsewhere else []
    moved = set(_one_each(inputs, _records_of(inputs, records)).values())
    return [record for record in elsewhere if record not in moved]


def known_among(inputs: Sequence[InputFiles], split: SplitRecord) -> set[str]:
    """The names of the inputs whose rows the split has. One that has changed is an error."""
    if inputs:
        _require_contents(split)
    known = _known(inputs, split.details.inputs, split)
    new = [each for each in inputs if each.name not in known]
    if former := _known(new, split.details.former_inputs, split):
        raise HfxError(
            f"Split {split.name!r} was saved over after the rows of {listed(sorted(former), 3)} "
            "went into it, so it may still hold them, and nothing was appended. Name only the new "
            "files, or convert all files again with overwrite=True (--overwrite) and no append."
        )
    return known


def _known(
    inputs: Sequence[InputFiles], records: Sequence[InputRecord], split: SplitRecord
) -> set[str]:
    pairs = list(zip(inputs, alike := _records_of(inputs, records), strict=True))
    found = {record for _, own in pairs for record in own}
    by_place = {record.place: record for record in records}
    # Where files have moved and kept their names, the others of the corpus have moved too.
    has_moved = any(
        record.name == each.name and record.bytes and record.place not in each.places
        for each, own in pairs
        for record in own
    )
    by_name = {record.name: record for record in records if has_moved}
    for each in (each for each, own in pairs if not own):
        for record in filter(None, [*map(by_place.get, each.places), by_name.get(each.name)]):
            # A log that was rotated leaves its name to a new file.
            is_rotated = record in found and each.inflated_content(record.bytes) != record.content
            if record.bytes and not is_rotated:
                raise HfxError(
                    f"{each.name} has changed since its rows went into split {split.name!r}, so "
                    "nothing was appended. Convert all files again without append, or put the new "
                    "rows into a file of their own."
                )
    return set(_one_each(inputs, alike))


def _one_each(
    inputs: Sequence[InputFiles], alike: Sequence[Sequence[InputRecord]]
) -> dict[str, InputRecord]:
    """By name, the record that an input is. Two files with the same bytes are still two files."""
    pairs = list(zip(inputs, alike, strict=True))
    found = {each.name: r for each, own in pairs for r in own if r.place == each.place}
    taken = set(found.values())
    for each, own in (pair for pair in pairs if pair[0].name not in found):
        free = (r for r in own if not r.bytes or not (r in taken or _lies_beside(r, each)))
        if record := next(free, None):
            found[each.name] = record
            taken.add(record)
    return found


def _lies_beside(record: InputRecord, each: InputFiles) -> bool:
    """Whether the record's own file is still there, so that `each` is not that file renamed."""
    file, base = each.files[0], posixpath.basename(record.name)
    address = posixpath.join(posixpath.dirname(each.address), base)
    if fingerprint(address) != record.place or _packing(base) != _packing(each.name):
        return False
    info = file.folder.info(posixpath.join(posixpath.dirname(file.name), base))
    return bool(info and fingerprint([info.version or info.stamp]) == record.version)


def copies_among(inputs: Sequence[InputFiles], known: set[str]) -> set[str]:
    """The names of new files that are another of these, only compressed or rotated."""
    files = sorted((each for each in inputs if each.digest), key=lambda e: e.name not in known)
    if len({_packing(each.name)[1] for each in files}) < 2 or files[-1].name in known:
        return set()
    by_start = defaultdict(list)
    for each, start in zip(files, map_io(lambda each: each.start, files), strict=True):
        by_start[start].append(each)
    in_doubt = [
        each
        for start, alike in by_start.items()
        if start and alike[-1].name not in known and len({_packing(e.name) for e in alike}) > 1
        for each in alike
    ]
    originals, copies = defaultdict[tuple[str, str], list[str]](list), set()
    for each, content in zip(in_doubt, map_io(InputFiles.inflated_content, in_doubt), strict=True):
        suffix, packing = _packing(each.name)
        alike = originals[content, suffix]
        if any(_packing(n)[1] != packing and _in_one_partition(n, each.name) for n in alike):
            copies.add(each.name)
        else:
            alike.append(each.name)
    return copies - known


def _records_of(
    inputs: Sequence[InputFiles], records: Sequence[InputRecord]
) -> list[list[InputRecord]]:
    """For each input, the records of its content. A file is read only where that is in doubt."""
    if not records:
        return [[] for _ in inputs]
    unchanged = {(record.place, record.version): record for record in records}
    by_content = defaultdict(list)
    for record in records:
        by_content[record.content].append(record)
    sizes, starts = {record.bytes for record in records}, {record.start for record in records}
    # Older records have no start. That of a plain file still has the digest of its content.
    has_old_plain = any(not (record.start or _compression(record.name)) for record in records)

    def by_reading(each: InputFiles) -> list[InputRecord]:
        contents = []
        if each.start and (each.start in starts or (has_old_plain and _compression(each.name))):
            contents.append(each.inflated_content())
        if each.size in sizes and not any(map(by_content.get, contents)):
            contents.append(each.stored_content)
        return [
            record
            for content in contents
            for record in by_content.get(content, ())
            if _in_one_partition(record.name, each.name)
        ]

    same = [unchanged.get((each.place, each.version)) for each in inputs]
    in_doubt = [each for each, known in zip(inputs, same, strict=True) if not known]
    read = iter(map_io(by_reading, in_doubt))
    return [[known] if known else next(read) for known in same]


def _require_contents(split: SplitRecord) -> None:
    """The shards of a compaction or a migration are named as sources too, but are no inputs."""
    names = [record.name for record in split.details.inputs if not record.place]
    if names := [name for name in names if not (is_shard(name) or name.endswith(".arrow"))]:
        raise HfxError(
            f"Of the files that split {split.name!r} came from, only the names were recorded "
            f"({listed(names, 3)}), so an append could add their rows twice. Convert all files "
            "once with overwrite, or add new rows with hfx.save(..., append=True)."
        )


def _in_one_partition(one: str, other: str) -> bool:
    """The same bytes under `day=1/` and under `day=2/` are different rows."""
    first, second = (dict(re.findall(r"([^/=]+)=([^/]*)/", name)) for name in (one, other))
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _compression(name: str) -> str:
    return next((suffix for suffix in _COMPRESSIONS if name.endswith(suffix)), "")


def _packing(name: str) -> tuple[str, str]:
    """The suffix of its format, and what follows it: ".jsonl" and ".2.gz" for `a.jsonl.2.gz`."""
    stem = name.removesuffix(_compression(name)).rstrip("0123456789.-")
    return posixpath.splitext(stem)[1], name.removeprefix(stem)
