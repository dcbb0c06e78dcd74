"""The source of `hfx.convert`: files, sorted into configs and splits."""

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hfx import compat
from hfx.errors import HfxError
from hfx.features.schema import Schema
from hfx.features.shape import Shape
from hfx.format.layout import Layout
from hfx.format.names import DEFAULT_CONFIG, DEFAULT_SPLIT, Key
from hfx.options import Access, PathLike
from hfx.sources import naming
from hfx.sources.arrays.source import array_splits
from hfx.sources.base import Attachment, Source, Split, about_of
from hfx.sources.find import Found, Input, find
from hfx.sources.formats import FORMATS, OTHER_FORMATS
from hfx.sources.json.part import JsonPart
from hfx.sources.parquet import parquet_parts, shared_schema
from hfx.sources.partitions import Constants, partitions
from hfx.targets.base import CARD, File, Target
from hfx.text import counted, listed, natural_order

_SPLIT_ORDER = ("train", "validation", "test")


@dataclass(frozen=True)
class Request:
    format: str | None = None
    features: Any = None
    pattern: str | None = None
    split: str | None = None
    config: str | None = None
    rows: str | None = None
    arrays: str | Sequence[str] | None = None


def files_source(
    paths: PathLike | Sequence[PathLike], request: Request, access: Access, dest: Target | None
) -> Source:
    wanted = {"jsonl": "json", "ndjson": "json"}.get(request.format or "", request.format)
    if wanted not in (None, *FORMATS):
        raise HfxError(f"format={wanted!r} is not one of {', '.join(FORMATS)}.")
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(paths, Sequence) or not paths:
        raise HfxError("hfx.convert takes one or more paths. For a dataset, use hfx.save.")
    return source_of(find(paths, wanted, access, dest), request)


def source_of(found: Found, request: Request) -> Source:
    given = None if request.features is None else _schema(request.features)
    if carded := _from_card(found, request, given):
        return carded
    if found.is_media_folder and found.inputs and not request.format:
        raise HfxError(
            f"{found.inputs[0]} labels the media beside it, which convert would leave out. "
            f"{OTHER_FORMATS}"
        )
    groups, skipped = _grouped(found, request)
    inputs = [each for group in groups.values() for each in group]
    family = _family(inputs, request)
    constants = partitions([each.name for each in inputs], split_is_named=not request.split)
    warnings: list[str] = []
    if family == "json":
        splits = [_json_split(key, group, given) for key, group in groups.items()]
    elif family == "parquet":
        splits = [
            _parquet_split(key, [(each.files[0], each.name) for each in group], given, constants)
            for key, group in groups.items()
        ]
    else:
        splits, warnings = array_splits(groups, request.rows, request.arrays)
    keys = dict.fromkeys(key for some in constants.values() for key in some)
    if keys and family != "parquet" and not request.pattern:
        warnings.append(
            f"The folders' names hold {listed(keys)}, and only for Parquet do they become columns. "
            f"For a config each, pass --pattern '{next(iter(keys))}={{config}}/**'."
        )
    files = [file for each in inputs for file in each.files]
    notes = [f"Skipped {counted(len(skipped), 'file')}: {listed(skipped, 20)}."] if skipped else []
    if not (request.pattern or request.split or request.config):
        for (_, split), group in groups.items():
            notes += naming.doubts(split, [each.name for each in group if not constants[each.name]])
    size = sum(file.info.size for file in files)
    return Source(splits, stored_bytes=size, inputs=files, notes=notes, warnings=warnings)


def _schema(features: Any) -> Schema:
    try:
        return Schema(compat.canonical(compat.spec_of(features)))
    except (TypeError, AttributeError, KeyError) as error:
        raise HfxError("features= takes a datasets.Features.") from error


def _grouped(found: Found, request: Request) -> tuple[dict[Key, list[Input]], list[str]]:
    inputs = found.inputs
    keys: Sequence[Key | None]
    if request.pattern:
        keys = naming.by_pattern(request.pattern, [each.address for each in inputs])
    elif len(inputs) > 1 and all(each.format == "minari" for each in inputs):
        keys = [
            (each.name.removesuffix("/data").replace("/", "-"), DEFAULT_SPLIT) for each in inputs
        ]
    else:
        names = [each.name for each in inputs]
        keys = naming.by_convention(names, posixpath.basename(found.root), request.split)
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
        raise HfxError(
            f"None of these is a file of {', '.join(FORMATS)}: {listed(skipped)}. {OTHER_FORMATS}"
        )
    return {key: groups[key] for key in sorted(groups, key=_order)}, skipped


def _order(key: Key) -> tuple[Any, ...]:
    config, split = key
    rank = _SPLIT_ORDER.index(split) if split in _SPLIT_ORDER else len(_SPLIT_ORDER)
    return config != DEFAULT_CONFIG, natural_order(config), rank, natural_order(split)


def _family(inputs: Sequence[Input], request: Request) -> str:
    examples = {each.format: each.name for each in inputs}
    families = {name if name in ("json", "parquet") else "arrays" for name in examples}
    if len(families) > 1:
        raise HfxError(
            f"The files are of several formats, such as {listed(examples.values())}. Choose one "
            "with --format, or name only the files that you want."
        )
    (family,) = families
    if family != "arrays" and (request.rows or request.arrays):
        raise HfxError("rows and arrays apply only to HDF5, Zarr, safetensors and npz.")
    if family == "arrays" and request.features is not None:
        raise HfxError("Arrays keep their own dtypes, so features does not apply to them.")
    return str(family)


def _json_split(key: Key, inputs: Sequence[Input], given: Schema | None) -> Split:
    parts = [JsonPart(each.files[0], each.name, given) for each in inputs]
    return Split(*key, parts, given, shape=None if given else Shape())


def _parquet_split(
    key: Key,
    files: Sequence[tuple[File, str]],
    given: Schema | None,
    constants: Mapping[str, Constants] | None = None,
) -> Split:
    parts = parquet_parts(files, constants)
    for part in parts:
        if given and (extra := part.schema.spec.keys() - given.spec.keys()):
            raise HfxError(
                f"{part.files[0]} has the column {min(extra)!r}, which the features lack."
            )
    return Split(*key, parts, given or shared_schema(parts))


def _from_card(found: Found, request: Request, given: Schema | None) -> Source | None:
    """A Parquet dataset with a card keeps the configs, splits and features that the card gives."""
    if not found.only_folder or request.pattern or request.format not in (None, "parquet"):
        return None
    folder, files = found.only_folder
    layout = Layout(folder, files, folder.read(CARD) if CARD in files else None)
    if layout.marker and not layout.splits:
        raise HfxError(f"{folder} holds an export that was not finished. Run that call again.")
    if layout.is_inferred or not layout.splits or not all(map(layout.is_parquet, layout.splits)):
        return None
    splits = []
    for record in layout.splits:
        if record.patterns and not record.shards:
            raise HfxError(f"The card in {folder} names {record.patterns[0]}, which is missing.")
        key = request.config or record.config, request.split or record.name
        shards = [(layout.file(shard.path), shard.path) for shard in record.shards]
        stated = layout.card_features(record.card_config) if shards else record.features
        split = _parquet_split(key, shards, given or (None if stated is None else Schema(stated)))
        attachments = [
            Attachment(posixpath.basename(each.path), partial(_chunks, layout.file(each.path)))
            for each in record.attachments
        ]
        splits.append(replace(split, attachments=attachments))
    if len({split.key for split in splits}) < len(splits):
        raise HfxError(f"The card in {folder} names several splits, which cannot share one name.")
    inputs = [layout.file(file.path) for record in layout.splits for file in record.files]
    return Source(
        splits,
        about={name: about_of([info]) for name, info in layout.infos.items()},
        stored_bytes=sum(file.info.size for file in inputs),
        inputs=inputs,
    )


def _chunks(file: File) -> Iterator[bytes]:
    with file.open() as stream:
        yield from iter(lambda: stream.read(1 << 24), b"")
