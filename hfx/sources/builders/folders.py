"""Image and audio folders as entries of the registry.

Stock's builder says which rows the files make. Those rows hold only names, so that the media is
read as it is written, by several cores.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from hfx.common.text import counted, listed
from hfx.data import compat
from hfx.data.cast import cast_table
from hfx.data.schema import Schema
from hfx.format.names import Key
from hfx.sources.arrow.tables import held_part
from hfx.sources.base import Part, Source, Split
from hfx.sources.builders.compat import FOLDER_BUILDERS
from hfx.sources.builders.listings import Listing, by_folders, by_metadata
from hfx.sources.entry import Description, Format, Groups, Input, Rank, Request
from hfx.sources.joining import widest
from hfx.sources.media import MediaFiles


def _source(groups: Groups, request: Request, builder: str) -> Source:
    keys = {each.name: key for key, inputs in groups.items() for each in inputs}
    media = {each.name: each for each in request.found if each.format == builder}
    metadata = [each for each in request.found if each.format != builder]
    warnings: list[str] = []
    if metadata:
        listings = list(by_metadata(builder, metadata, media))
        unlisted = _unlisted(listings, groups, warnings)
        listings += by_folders(builder, unlisted, has_labels=False)
    else:
        listings = list(by_folders(builder, list(media.values()), has_labels=True))
    schema, varied = widest((listing.folder, listing.schema.spec) for listing in listings)
    parts: dict[Key, list[Part]] = {key: [] for key in groups}
    for listing in listings:
        for key, part in _parts(listing, schema, keys):
            parts[key].append(part)
    if "label" not in schema.spec and not metadata:
        warnings += [*_lost_labels(groups)][:1]
    splits = [Split(*key, each, schema, varied=varied) for key, each in parts.items()]
    return Source(splits, warnings=warnings)


def _unlisted(listings: Sequence[Listing], groups: Groups, warnings: list[str]) -> list[Input]:
    """The files of the splits that have no metadata at all, as a test set may."""
    named = {name for listing in listings for row in listing.files for name in row}
    whole, stray = [], []
    for inputs in groups.values():
        others = [each for each in inputs if each.name not in named]
        if len(others) == len(inputs):
            whole += others
        else:
            stray += [each.name for each in others]
    if stray:
        count = counted(len(stray), "file")
        warnings.append(f"Left out {count} that no metadata names, as stock does: {listed(stray)}.")
    return whole


def _parts(listing: Listing, schema: Schema, keys: Mapping[str, Key]) -> Iterator[tuple[Key, Part]]:
    """A row belongs to the split of the first file that it names."""
    table = cast_table(listing.table, schema)
    rows: dict[Key, list[int]] = {}
    for row, names in enumerate(listing.files):
        if key := keys.get(names[0]):
            rows.setdefault(key, []).append(row)
    for key, chosen in rows.items():
        yield key, held_part(table.take(chosen), schema, MediaFiles(listing.folder))


def _lost_labels(groups: Groups) -> Iterator[str]:
    for inputs in groups.values():
        folders = dict.fromkeys(posixpath.dirname(each.name) or "." for each in inputs)
        if len(folders) > 1:
            yield (
                f"The folders {listed(folders)} give no labels. For that, at least two with "
                "different names must lie at one depth, and none at another."
            )


def _entry(builder: str, media: str) -> Format:
    suffixes = {
        suffix.lower() for suffix, its in compat.BUILDER_BY_SUFFIX.items() if its == builder
    }
    doubt = "It guesses the types of metadata from its first rows, and splits from any name."
    return Format(
        builder,
        partial(_source, builder=builder),
        lambda *_: Description(f"{media} folder", doubt=doubt),
        suffix=f"({'|'.join(map(re.escape, sorted(suffixes)))})",
        rank=Rank.LOOSE,
        is_media=True,
    )


FOLDERS = [_entry(builder, builder.removesuffix("folder")) for builder in FOLDER_BUILDERS]
