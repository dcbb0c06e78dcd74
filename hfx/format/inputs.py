"""Remember which files a split was converted from, and know them again."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint
from hfx.common.threads import map_io
from hfx.format.manifest import InputRecord, SplitRecord, checksum
from hfx.stores.base import File


class InputFiles(NamedTuple):
    """One input: a file, or the files of a folder that is one dataset."""

    name: str
    address: str
    files: Sequence[File]

    def record(self, with_content: bool = True) -> InputRecord:
        files = sorted(self.files, key=lambda file: file.name)
        version = fingerprint([file.info.version or file.info.stamp for file in files])
        content = fingerprint(list(map(_content_of, files))) if with_content else ""
        size = sum(file.info.size for file in files)
        return InputRecord(self.name, size, fingerprint(self.address), version, content)


def match(
    old: Sequence[InputRecord], new: Sequence[InputRecord], by_name: bool = False
) -> dict[int, InputRecord]:
    """For the places in `new` of the inputs that `old` has too, the old record."""
    by_place = {record.place: record for record in old if record.place}
    found = {at: by_place[each.place] for at, each in enumerate(new) if each.place in by_place}
    taken, left = set(found.values()), defaultdict(list)
    for record in old:
        if record not in taken:
            left[posixpath.basename(record.name)].append(record)

    def pair(is_same: Callable[[InputRecord, InputRecord], object]) -> None:
        for at, each in enumerate(new):
            namesakes = [] if at in found else left[posixpath.basename(each.name)]
            if record := next((one for one in namesakes if is_same(one, each)), None):
                found[at] = record
                namesakes.remove(record)

    count = len(found)
    pair(lambda one, other: one.content and one.content == other.content)
    # If files were found in a new place, the corpus has moved, and its names still hold.
    by_name = by_name or len(found) > count
    pair(lambda one, other: one.name == other.name and (by_name or not one.place))
    pair(lambda one, other: not one.place and _is_tail(one.name, other.name))
    return found


def known_among(inputs: Sequence[InputFiles], split: SplitRecord) -> dict[str, InputRecord]:
    """The inputs whose rows the split has, by name. One that has changed since is an error."""
    old = split.details.inputs
    unchanged = {(record.place, record.version) for record in old}
    sizes = {record.bytes for record in old}

    def record_of(each: InputFiles) -> InputRecord:
        listed = each.record(with_content=False)
        is_in_doubt = (listed.place, listed.version) not in unchanged and listed.bytes in sizes
        return each.record() if is_in_doubt else listed

    new = map_io(record_of, inputs)
    known = {}
    for at, record in match(old, new).items():
        is_listed_alike = (record.place, record.version) == (new[at].place, new[at].version)
        if record.place and not is_listed_alike and record.content != new[at].content:
            raise HfxError(
                f"{inputs[at].name} has changed since its rows went into split {split.name!r}, "
                "so nothing was appended. Convert all files again without append, or put the new "
                "rows into a file of their own."
            )
        known[inputs[at].name] = record
    return known


def _content_of(file: File) -> str:
    if not file.local_path:
        return file.info.version or file.info.stamp
    with file.open() as stream:
        return checksum(stream)


def _is_tail(one: str, other: str) -> bool:
    """Names are relative to what the inputs of a call share, so they may be cut differently."""
    return one.endswith(f"/{other}") or other.endswith(f"/{one}")
