"""The source of `hfx.convert`: files, sorted into configs and splits."""

import os
import posixpath
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.common.text import counted, listed, natural_order
from hfx.format.inputs import InputFiles, known_among
from hfx.format.names import DEFAULT_CONFIG, DEFAULT_SPLIT, Key
from hfx.format.snapshot import Snapshot
from hfx.sources import naming
from hfx.sources.base import Source
from hfx.sources.columns import column_names, with_columns
from hfx.sources.find import DELTA_LOG, Found, find
from hfx.sources.formats import Format, Groups, Input, Request
from hfx.sources.naming import partitions
from hfx.sources.registry import FORMATS, OTHER_FORMATS
from hfx.stores.base import Store
from hfx.stores.requests import without_credentials


class KnownInputs:
    """The inputs of a call that earlier calls have converted. Without an append, none are."""

    def __init__(self, inputs: Mapping[Key, Sequence[InputFiles]], dest: Snapshot | None) -> None:
        self._is_append = dest is not None
        self._records = {
            (split.key, name): record
            for split in (dest.splits if dest else ())
            for name, record in known_among(inputs.get(split.key, ()), split).items()
        }

    def has(self, key: Key, name: str) -> bool:
        return (key, name) in self._records

    def appended(self, source: Source) -> Source:
        """The source of the other inputs, as the call is to write it."""
        if not self._is_append:
            return source
        notes, warnings = list(source.notes), list(source.warnings)
        if self._records:
            notes.append(f"Skipped {counted(len(self._records), 'file')} that the export has.")
        if unchecked := [name for (_, name), each in self._records.items() if not each.place]:
            warnings.append(
                f"The export knows only the names of {listed(unchecked, 3)}, so they were skipped "
                "even if they have changed. Convert all files once without append to record more."
            )
        splits = [replace(split, append=True) for split in source.splits]
        return replace(source, splits=splits, notes=notes, warnings=warnings)


_SPLIT_ORDER = ("train", "validation", "test")


def files_source(
    paths: PathLike | Sequence[PathLike], request: Request, access: Access, dest: Store | None
) -> Source:
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(paths, Sequence) or not paths:
        raise HfxError("hfx.convert takes one or more paths. For a dataset, use hfx.save.")
    return source_of(find(paths, request.format, access, dest), request)


def source_of(found: Found, request: Request) -> Source:
    columns = column_names(request.columns)
    return with_columns(_whole_source(found, replace(request, columns=columns)), columns)


def _whole_source(found: Found, request: Request) -> Source:
    if carded := _from_card(found, request):
        known = KnownInputs({s.key: s.inputs for s in carded.splits}, request.appended_to)
        new = [s for s in carded.splits if not any(known.has(s.key, i.name) for i in s.inputs)]
        return known.appended(replace(carded, splits=new))
    if found.is_media_folder and found.inputs and not request.format:
        raise HfxError(
            f"{found.inputs[0]} labels the media beside it, which convert would leave out. "
            f"{OTHER_FORMATS}"
        )
    groups, skipped = _grouped(found, request)
    inputs = [each for group in groups.values() for each in group]
    entry = shared_format(inputs, request)
    columns = partitions([each.name for each in inputs], split_is_named=not request.split)
    for group in groups.values():
        group[:] = [replace(each, partitions=columns[each.name]) for each in group]
    source = _of_new_inputs(entry, groups, replace(request, found=[*found.inputs, *found.metadata]))
    notes, warnings = list(source.notes), list(source.warnings)
    keys = dict.fromkeys(key for some in columns.values() for key in some)
    if keys and not (entry.has_partitions or request.pattern):
        warnings.append(
            f"The folders' names hold {listed(keys)}, and only for Parquet do they become columns. "
            f"For a config each, pass --pattern '{next(iter(keys))}={{config}}/**'."
        )
    if any(DELTA_LOG in name.split("/") for name in skipped):
        warnings.append(
            "The source is a Delta table, and hfx reads all its files without its log. Rows that "
            "were deleted or changed come back, unless the table has been vacuumed since."
        )
    if skipped:
        notes.append(f"Skipped {counted(len(skipped), 'file')}: {listed(skipped, 20)}.")
    if not (request.pattern or request.split or request.config or entry.is_media):
        notes += _doubts(groups)
    files = [file for each in (*inputs, *found.metadata) for file in each.files]
    return replace(source, inputs=files, notes=notes, warnings=warnings)


def _of_new_inputs(entry: Format, groups: Groups, request: Request) -> Source:
    def files_of(group: Sequence[Input]) -> list[InputFiles]:
        return [InputFiles(each.name, each.address, each.files) for each in group]

    known = KnownInputs({key: files_of(each) for key, each in groups.items()}, request.appended_to)
    groups = {
        key: new
        for key, group in groups.items()
        if (new := [each for each in group if not known.has(key, each.name)])
    }
    source = entry.source(groups, request) if groups else Source()
    splits = [replace(s, inputs=files_of(groups.get(s.key, ()))) for s in source.splits]
    size = sum(file.info.size for group in groups.values() for each in group for file in each.files)
    return known.appended(replace(source, splits=splits, stored_bytes=size))


def _doubts(groups: Groups) -> Iterator[str]:
    for (_, split), group in groups.items():
        if not all(each.key for each in group):
            yield from naming.doubts(split, [each.name for each in group if not each.partitions])
        elif len(exports := dict.fromkeys(each.folder.url for each in group)) > 1:
            yield (
                f"Split {split!r} joins the exports {listed(exports)}. For a config each, convert "
                "them one at a time with --config-name."
            )


def shared_format(inputs: Sequence[Input], request: Request) -> Format:
    """The entry that reads all these inputs, and takes the options that were given."""
    examples = {each.format or "": each.name for each in inputs}
    entry, *others = (FORMATS[name] for name in examples)
    if any(other.source is not entry.source for other in others):
        raise HfxError(
            f"The files are of several formats, such as {listed(examples.values())}. Choose one "
            "with --format, or name only the files that you want."
        )
    for option, given in request.options.items():
        if given not in (None, (), []) and option not in entry.options:
            takers = listed(each.name for each in FORMATS.values() if option in each.options)
            raise HfxError(f"{option} does not apply to {entry.name}, only to {takers}.")
    return entry


def _from_card(found: Found, request: Request) -> Source | None:
    for entry in () if request.pattern else FORMATS.values():
        if found.only_folder and entry.from_card and request.format in (None, entry.name):
            return entry.from_card(Snapshot.of(*found.only_folder), request)
    return None


def _grouped(found: Found, request: Request) -> tuple[dict[Key, list[Input]], list[str]]:
    inputs = found.inputs
    keys: Sequence[Key | None]
    (config_of, *others) = {FORMATS[each.format or ""].config_of for each in inputs} or [None]
    if request.pattern:
        keys = naming.by_pattern(request.pattern, [each.address for each in inputs])
    elif inputs and all(each.key for each in inputs):
        keys = [each.key for each in inputs]
    elif len(inputs) > 1 and config_of and not others:
        keys = [(config_of(each), DEFAULT_SPLIT) for each in inputs]
    else:
        names = [each.name for each in inputs]
        is_media = any(FORMATS[each.format or ""].is_media for each in inputs)
        keys_of = naming.of_media if is_media else naming.by_convention
        keys = keys_of(names, posixpath.basename(found.root), request.split)
    groups: dict[Key, list[Input]] = {}
    skipped = list(found.skipped)
    for each, key in zip(inputs, keys, strict=True):
        if key is None:
            skipped.append(each.name)
        else:
            groups.setdefault((request.config or key[0], request.split or key[1]), []).append(each)
    if not groups:
        if inputs:
            raise HfxError(f"None of these files matches {request.pattern!r}: {listed(skipped)}.")
        if found.exports:
            raise _only_exports(found.exports)
        raise HfxError(
            f"None of these is a file of {', '.join(FORMATS)}: {listed(skipped)}. {OTHER_FORMATS}"
        )
    return {key: groups[key] for key in sorted(groups, key=_order)}, skipped


def _only_exports(exports: Sequence[Input]) -> HfxError:
    first, *others = paths = [shlex.quote(without_credentials(str(each))) for each in exports]
    cure = f"Name it: hfx convert {first} DEST"
    if others:
        cure = (
            f"To merge them split by split, name each: hfx convert {' '.join(paths[:4])}"
            f"{' ...' if paths[4:] else ''} DEST. For a config each, convert them one at a time "
            "with --config-name."
        )
    return HfxError(
        f"The source holds only {counted(len(exports), 'hfx export')}, and convert passes over "
        f"those that it is not given by name. {cure}"
    )


def _order(key: Key) -> tuple[Any, ...]:
    config, split = key
    rank = _SPLIT_ORDER.index(split) if split in _SPLIT_ORDER else len(_SPLIT_ORDER)
    return config != DEFAULT_CONFIG, natural_order(config), rank, natural_order(split)
