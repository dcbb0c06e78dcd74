"""Tell the files that are the data from those that only lie beside it."""

import json
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from hfx.format.names import INFO
from hfx.sources.entry import Input, Rank
from hfx.sources.naming import SPLIT_WORDS
from hfx.sources.registry import FORMATS, format_of
from hfx.stores.base import File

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
