"""Assign the input files of `convert` to splits, and make their `Source`."""

import os
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.options import Access, PathLike
from hfx.common.text import counted, listed, natural_order
from hfx.format.inputs import InputFiles, copies_among, known_among
from hfx.format.names import DEFAULT_CONFIG, DEFAULT_SPLIT, Key, builder_of
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Source
from hfx.sources.columns import as_requested, column_names
from hfx.sources.find import Found, find
from hfx.sources.formats import Format, Groups, Input, Request
from hfx.sources.lines import COMPRESSED, content_of
from hfx.sources.registry import FORMATS, OTHER_FORMATS
from hfx.sources.zip import outermost
from hfx.stores import open_store
from hfx.stores.base import Store
from hfx.stores.requests import without_credentials

_CORPORA = [
    re.compile(r"(?:(?:.*/)?(?P<config>[^/]+)/)?c4-(?P<split>train|validation)\.\d+-of-\d+\..*"),
    re.compile(r"(?:.*/)?c4-(?P<config>[\w-]+?)(?:-(?P<split>validation))?\.tfrecord-\d+-of-.*"),
    re.compile(r"(?:.*/)?(?P<config>[A-Za-z]{2,5}(?:-[A-Za-z]+)?)_meta(?:_part_\d+)?\.jsonl.*"),
]
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_ORDER = ("train", "validation", "test")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def files_source(
    paths: PathLike | Sequence[PathLike], request: Request, access: Access, dest: Store | None
) -> Source:
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(paths, Sequence) or not paths:
        raise HfxError("hfx.convert takes one or more paths. For a dataset, use hfx.save.")
    options = dict(request.options)
    if (root := options.pop("media_root", None)) is not None:
        request = replace(request, media_root=open_store(root, access))
    return source_of(find(paths, request.format, access, dest), replace(request, options=options))


def source_of(found: Found, request: Request) -> Source:
    request = replace(request, columns=column_names(request.columns))
    return _of_card(found, request) or _of_files(found, request)


def _of_card(found: Found, request: Request) -> Source | None:
    """The source that a folder is as a whole, if its card tells the splits."""
    entries = (each for each in FORMATS.values() if request.format in (None, each.name))
    from_card = next((each.from_card for each in entries if each.from_card), None)
    if request.pattern or not (found.only_folder and from_card):
        return None
    if not (source := from_card(Snapshot.of(*found.only_folder), request)):
        return None
    known = {split.key: _known(split.inputs, split.key, request) for split in source.splits}
    new = replace(source, splits=[split for split in source.splits if not known[split.key]])
    return _appended(as_requested(new, request, {}, is_joined=False), known, request)


def _of_files(found: Found, request: Request) -> Source:
    groups, unread, is_unnamed = _grouped(found, request)
    inputs = [each for group in groups.values() for each in group]
    entry = _shared_format(inputs, request)
    files = {each.name: _files_of(each, entry) for each in inputs}
    known, copies, new = {}, set[str](), {}
    for key, group in groups.items():
        own = [files[each.name] for each in group]
        known[key] = _known(own, key, request)
        copies |= copies_among(own, known[key])
        if rest := [e for e in group if e.name not in known[key] and e.name not in copies]:
            new[key] = rest
    source = _of_groups(entry, new, replace(request, found=[*inputs, *found.metadata]), unread)
    splits = [  # A format that leaves files out names those that it takes.
        replace(s, inputs=[files[each.name] for each in s.inputs or new.get(s.key, ())])
        for s in source.splits
    ]
    read = [file for each in (*inputs, *found.metadata) for file in each.files]
    notes = list(source.notes)
    if skipped := [*found.skipped, *(each.name for each in found.inputs if each.name not in files)]:
        notes.append(f"Skipped {counted(len(skipped), 'file')}: {listed(skipped, 20)}.")
    if copies:
        notes.append(f"Skipped as copies of other files: {listed(sorted(copies), 20)}.")
    source = replace(
        source,
        splits=splits,
        is_unnamed=is_unnamed,
        stored_bytes=sum(each.size for split in splits for each in split.inputs),
        inputs=list({id(file): file for file in map(outermost, read)}.values()),
        notes=notes,
    )
    return _appended(source, known, request)


def _of_groups(entry: Format, groups: Groups, request: Request, unread: Sequence[Input]) -> Source:
    """The splits of these inputs. `unread` are the other files beside them that may be data."""
    if not groups:
        return Source()
    inputs = [] if entry.has_partitions else [each for group in groups.values() for each in group]
    partitions = {each.name: each.partitions for each in inputs if each.partitions}
    added = {name for own in partitions.values() for name in own}
    columns = tuple(name for name in request.columns or () if name not in added)
    source = entry.source(groups, replace(request, columns=columns or None))
    schemas = [split.schema for split in source.splits]
    schemas += [part.schema for split in source.splits for part in split.parts]
    if any(schema and schema.has_media for schema in schemas):  # The rows name those files.
        unread = [each for each in unread if not (each.format or builder_of(each.name))]
    if unread:
        raise _several_formats([next(iter(groups.values()))[0], *unread])
    return as_requested(source, request, partitions, is_joined=not entry.is_media)


def _files_of(each: Input, entry: Format) -> InputFiles:
    digest = content_of if COMPRESSED in (entry.suffix or "") else None
    is_local = outermost(each.file).folder.is_local
    return InputFiles(each.name, each.address, each.files, digest, is_local)


def _known(inputs: Sequence[InputFiles], key: Key, request: Request) -> set[str]:
    """The names of the inputs that the split has already, if it is appended to."""
    split = request.stored(key)
    return known_among(inputs, split) if split else set()


def _appended(source: Source, known: Mapping[Key, set[str]], request: Request) -> Source:
    if request.appended_to is None:
        return source
    count = sum(map(len, known.values()))
    notes = [f"Skipped {counted(count, 'file')} that the export has."] if count else []
    splits = [replace(split, append=True) for split in source.splits]
    return replace(source, splits=splits, notes=[*source.notes, *notes])


def _shared_format(inputs: Sequence[Input], request: Request) -> Format:
    """The entry that reads all these inputs, and takes the options that were given."""
    entry, *others = (FORMATS[name] for name in dict.fromkeys(e.format or "" for e in inputs))
    if any(other.source is not entry.source for other in others):
        raise _several_formats(inputs)
    for option, given in request.options.items():
        if given not in (None, (), []) and option not in entry.options:
            takers = listed(each.name for each in FORMATS.values() if option in each.options)
            raise HfxError(f"{option} does not apply to {entry.name}, only to {takers}.")
    return entry


def _several_formats(inputs: Sequence[Input]) -> HfxError:
    examples = {each.format: each.name for each in reversed(inputs)}
    choices = " or ".join(f"--format {name}" for name in sorted(filter(None, examples)))
    return HfxError(
        f"The files are of several formats, such as {listed(sorted(examples.values()))}, and one "
        f"call converts one. Choose it with {choices}, or name only the files that you want."
        + (f" {OTHER_FORMATS}" if None in examples else "")
    )


def _grouped(found: Found, request: Request) -> tuple[Groups, list[Input], bool]:
    """The inputs by split, the other files that may be data, and whether nothing told the split."""
    pairs, unread = _by_card(found, request), []
    if not pairs:
        keys = _keys(found, request)
        pairs = [(each, key) for each, key in zip(found.inputs, keys, strict=True) if key]
        matches = _by_pattern(request.pattern or "**", [each.address for each in found.unread])
        unread = [] if request.format else list(compress(found.unread, matches))
    if not pairs:
        raise _no_data(found, request)
    partitions = _partitions([each.name for each, _ in pairs], split_is_named=not request.split)
    labels = _labels(pairs, request) if FORMATS[pairs[0][0].format or ""].is_media else {}
    groups = defaultdict(list)
    for each, (config, split) in pairs:
        each = replace(each, partitions=partitions[each.name], label=labels.get(each.name, ""))
        key = request.config or config, request.split or split or DEFAULT_SPLIT
        groups[key].append(replace(each, key=key))
    is_unnamed = not (request.split or any(split for _, (_, split) in pairs))
    return {key: groups[key] for key in sorted(groups, key=_order)}, unread, is_unnamed


def _by_card(found: Found, request: Request) -> list[tuple[Input, Key]]:
    """The tables that the folder's card names, as stock reads them. One may be in many configs."""
    if not found.only_folder or request.pattern or request.split or request.config:
        return []
    snapshot, tables = Snapshot.of(*found.only_folder), defaultdict(list)
    for each in found.inputs:
        if not (FORMATS[each.format or ""].is_media or each.is_folder):
            tables[outermost(each.file).name].append(each)
    named = [(s.path, split.key) for split in snapshot.splits for s in split.shards]
    if snapshot.is_inferred or not all(path in tables for path, _ in named):
        return []
    return [(each, key) for path, key in named for each in tables[path]]


def _labels(pairs: Sequence[tuple[Input, Key]], request: Request) -> dict[str, str]:
    """By name. The folders that a pattern takes for a config or a split are no classes."""
    paths = {}
    for each, key in pairs:
        pieces = each.name.split("/")
        for name in key if request.pattern else ():
            if name in pieces[:-1]:
                pieces.remove(name)
        paths[each.name] = "/".join(pieces)
    places = _media_places(paths.values())
    return {name: places[posixpath.dirname(path)].label for name, path in paths.items()}


def _keys(found: Found, request: Request) -> Sequence[Key | None]:
    """The split is empty where nothing tells it."""
    inputs = found.inputs
    entries = [FORMATS[name or ""] for name in {each.format for each in inputs}]
    if request.pattern:
        return _by_pattern(request.pattern, [each.address for each in inputs])
    if all(each.key for each in inputs):
        return [each.key for each in inputs]
    if len(inputs) > 1 and len(entries) == 1 and (config_of := entries[0].config_of):
        return [(config_of(each), "") for each in inputs]
    keys_of = _of_media if any(entry.is_media for entry in entries) else _by_convention
    return keys_of([each.name for each in inputs], posixpath.basename(found.root), request.split)


def _no_data(found: Found, request: Request) -> HfxError:
    skipped = [*found.skipped, *(each.name for each in found.inputs)]
    if found.inputs:
        return HfxError(f"None of these files matches {request.pattern!r}: {listed(skipped)}.")
    if not found.exports:
        return HfxError(
            f"None of these is a file of {', '.join(FORMATS)}: {listed(skipped)}. If their names "
            f"do not tell their format, pass --format. {OTHER_FORMATS}"
        )
    paths = [shlex.quote(without_credentials(str(each))) for each in found.exports]
    cure = f"Name it: hfx convert {paths[0]} DEST"
    if len(paths) > 1:
        cure = (
            f"To merge them split by split, name each: hfx convert {' '.join(paths[:4])}"
            f"{' ...' if paths[4:] else ''} DEST. For a config each, convert them one at a time "
            "with --config-name."
        )
    return HfxError(
        f"The source holds only {counted(len(paths), 'hfx export')}, and convert passes over "
        f"those that it is not given by name. {cure}"
    )


def _order(key: Key) -> tuple[Any, ...]:
    config, split = key
    rank = _SPLIT_ORDER.index(split) if split in _SPLIT_ORDER else len(_SPLIT_ORDER)
    return config != DEFAULT_CONFIG, natural_order(config), rank, natural_order(split)


def _by_pattern(pattern: str, paths: Sequence[str]) -> list[Key | None]:
    """None for a path that does not match. The pattern may start at any folder of a path."""
    expression, seen = "", set()
    for piece in re.split(
        r"(\{[^{}]*\}|\*\*/?|[*?])", pattern.replace("\\", "/").removeprefix("./")
    ):
        if piece in ("{config}", "{split}"):
            name = piece[1:-1]
            expression += f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+?)"
            seen.add(name)
        elif piece.startswith("{") and piece.endswith("}"):
            raise HfxError(f"A pattern takes {{config}}, {{split}}, * and ?, but not {piece}.")
        else:
            wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
            expression += wildcards.get(piece) or re.escape(piece)
    matcher = re.compile(f"(?:.*/)?{expression}")
    return [_key(match, "") if (match := matcher.fullmatch(path)) else None for path in paths]


def _by_convention(paths: Sequence[str], folder: str, split: str | None) -> list[Key]:
    """Read the names of C4, mC4 and OSCAR, or else words such as train and test."""
    known = [next(filter(None, (corpus.fullmatch(p) for corpus in _CORPORA)), None) for p in paths]
    if all(known):
        return [_key(match, DEFAULT_SPLIT) for match in known if match]
    if any(known):
        raise _unclear([path for path, match in zip(paths, known, strict=True) if not match])
    if split:
        return [(DEFAULT_CONFIG, split)] * len(paths)
    words = [_split_word(path) for path in paths]
    if not any(words):
        return [(DEFAULT_CONFIG, _SPLIT_WORDS.get(folder.lower(), ""))] * len(paths)
    if not all(words):
        raise _unclear([path for path, word in zip(paths, words, strict=True) if not word])
    # Files named dev and files named validation are two splits, not one.
    meanings = [_SPLIT_WORDS[word] for word in set(words)]
    return [
        (DEFAULT_CONFIG, _SPLIT_WORDS[word] if meanings.count(_SPLIT_WORDS[word]) == 1 else word)
        for word in words
    ]


def _of_media(paths: Sequence[str], folder: str, split: str | None) -> list[Key]:
    """The outermost folders decide, since a class may be named "train" and a file "test"."""
    places = _media_places(paths)
    words = [places[posixpath.dirname(path)].split for path in paths]
    if all(words):
        return _by_convention([f"{word}/" for word in words], folder, split)
    untold = [p for p in paths if _SPLIT_WORDS.keys().isdisjoint(_folders_of(p.lower()))]
    if len(untold) < len(paths) and not split:
        raise _unclear(untold or paths)
    with suppress(HfxError):  # Unless all names tell a split, none does.
        return _by_convention(list(map(posixpath.basename, paths)), folder, split)
    return _by_convention([""] * len(paths), folder, split)


class _MediaPlace(NamedTuple):
    """What the folders above a medium say: the word for its split, and the path of its class."""

    split: str
    label: str


def _media_places(paths: Collection[str]) -> dict[str, _MediaPlace]:
    """By folder. A folder is a split only if all beside it are too, so `train/` may be a class."""
    chains = {folder: _folders_of(f"{folder}/") for folder in set(map(posixpath.dirname, paths))}
    children = defaultdict(set)
    for names in chains.values():
        for depth, name in enumerate(names):
            children[names[:depth]].add(name)
    levels = {parent: _split_folders(names) for parent, names in children.items()}
    if not all(any(levels[names[:n]] for n in range(len(names))) for names in chains.values()):
        levels = {parent: {} for parent in levels}
    outer, inner, words = {}, {}, {}
    for folder, names in chains.items():
        level = next((n for n in range(len(names)) if levels[names[:n]]), len(names))
        words[folder] = levels[names[:level]][names[level]] if names[level:] else ""
        # Unpacking often makes `train/train/` of `train/`.
        kept = [
            (depth, name)
            for depth, name in enumerate(names)
            if "=" not in name[1:] and not (depth and children[names[:depth]] == {names[depth - 1]})
        ]
        outer[folder] = "/".join(name for depth, name in kept if depth < level)
        inner[folder] = "/".join(name for depth, name in kept if depth > level)
    labels = inner if any(inner.values()) else outer
    return {folder: _MediaPlace(words[folder], labels[folder]) for folder in chains}


def _split_folders(names: Collection[str]) -> dict[str, str]:
    """The word in each name, if they are splits such as `train2017` and `val2017`."""
    words = {name: _words_in(name.removeprefix("split=")) for name in names}
    if any(len(own) != 1 for own in words.values()):
        return {}
    is_plain = all(name.lower().removeprefix("split=") in _SPLIT_WORDS for name in names)
    found = {name: min(own) for name, own in words.items()}
    return found if is_plain or len(set(found.values())) > 1 else {}


def _folders_of(path: str) -> tuple[str, ...]:
    """A zip file counts as the folder that it unpacks to."""
    return tuple(re.sub(r"(?i)\.zip$", "", name) for name in path.split("/")[:-1] if name)


def _words_in(name: str) -> set[str]:
    return {word for word in re.split(r"[-._ 0-9]+", name.lower()) if word in _SPLIT_WORDS}


def _split_word(path: str) -> str:
    """The innermost folder that is named for a split decides, then the file, then its zip file."""
    *folders, base = path.lower().split("/")
    for name in reversed(folders):
        if (word := name.removeprefix("split=")) in _SPLIT_WORDS:
            return word
    names = [base, *(name for name in reversed(folders) if name.endswith(".zip"))]
    words = next(filter(None, map(_words_in, names)), set())
    if len(words) > 1:
        raise _unclear([path])
    return words.pop() if words else ""


def _key(match: re.Match[str], split: str) -> Key:
    found = match.groupdict()
    return found.get("config") or DEFAULT_CONFIG, found.get("split") or split


def _unclear(paths: Sequence[str]) -> HfxError:
    stem = re.match(r"[^\d.]+?([-_](?=\d)|\.)", base := posixpath.basename(paths[0]))
    is_generic = "/" in paths[0] and re.match("(part|data|shard|chunk)[-_.]", base)
    pattern = f"{{split}}{stem[1]}*" if stem and not is_generic else "{split}/*"
    return HfxError(
        f"The names do not tell which split these files belong to: {listed(paths)}. Pass a "
        f"pattern such as --pattern {pattern!r}, name only the files that you want, or put all "
        "in one split with --split train."
    )


def _partitions(paths: Sequence[str], *, split_is_named: bool) -> dict[str, dict[str, pa.Scalar]]:
    """By path. A column is text, unless every value of it is an integer without leading zeros."""
    found = {path: _folder_values(path, split_is_named) for path in paths}
    texts = {
        name
        for pairs in found.values()
        for name, text in pairs.items()
        if text is not None and not _INTEGER.fullmatch(text)
    }
    return {
        path: {
            name: pa.scalar(text, pa.string()).cast(pa.string() if name in texts else pa.int64())
            for name, text in pairs.items()
        }
        for path, pairs in found.items()
    }


def _folder_values(path: str, split_is_named: bool) -> dict[str, str | None]:
    folders = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(name): None if text == _NULL_PARTITION else unquote(text)
        for name, equals, text in folders
        if name and equals
        if not (split_is_named and name.lower() == "split" and text.lower() in _SPLIT_WORDS)
    }
