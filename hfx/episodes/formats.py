"""Files of arrays as splits, with what else they hold as metadata: their part of the registry."""

import math
import posixpath
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice, starmap
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.episodes import minari
from hfx.episodes.containers import Leaf, Opener, Tree, open_hdf5, open_npz, open_safetensors
from hfx.episodes.layouts import Episode, Layout, Location, find_layout, with_frames
from hfx.episodes.model import ID, timeline
from hfx.episodes.reading import EpisodeIndex
from hfx.episodes.rows import ArrayPart, RowForm, arrow_dtype, as_json, row_form, without_gaps
from hfx.episodes.zarr import NODE_FILES, open_zarr_folder, open_zarr_zip
from hfx.format.manifest import Details
from hfx.format.names import Key
from hfx.sources.base import ROW_GROUP_BYTES, Source, Split
from hfx.sources.formats import Description, Format, Groups, Input, Request
from hfx.sources.metadata import Entry, Metadata
from hfx.stores.base import File, Listing

# Small row groups make one episode cheap to fetch.
_EPISODE_GROUP_BYTES = 2 << 20
_VALUES_AT_ONCE = 1 << 22
_SINGLE_FILES = {
    "hdf5": open_hdf5,
    "npz": open_npz,
    "safetensors": open_safetensors,
    "zarr": open_zarr_zip,
}


class _Container(NamedTuple):
    """One input file or folder, with what was found in it."""

    name: str
    opener: Opener
    layout: Layout
    # Minari's own metadata.json.
    minari: Mapping[str, Any] | None
    is_sequential: bool


def array_source(groups: Groups, request: Request) -> Source:
    rows, arrays = request.options.get("rows"), request.options.get("arrays")
    if rows not in (None, "episode", "step"):
        raise HfxError(f"rows={rows!r} is neither 'episode' nor 'step'.")
    chosen = [arrays] if isinstance(arrays, str) else list(arrays or ())
    made = [
        _split(key, inputs, rows, chosen, _earlier(request, key)) for key, inputs in groups.items()
    ]
    warnings = dict.fromkeys(warning for _, own in made for warning in own)
    return Source([split for split, _ in made], warnings=list(warnings))


def _earlier(request: Request, key: Key) -> EpisodeIndex | None:
    """The rows that a split is appended to."""
    if snapshot := request.appended_to:
        for record in snapshot.splits:
            if record.key == key and record.shards:
                return EpisodeIndex(snapshot, record)
    return None


def _split(
    key: Key,
    inputs: Sequence[Input],
    rows: str | None,
    chosen: Sequence[str],
    earlier: EpisodeIndex | None,
) -> tuple[Split, list[str]]:
    """With its warnings."""
    if earlier is not None and (kind := earlier.row_kind):
        if rows not in (None, kind):
            raise HfxError(f"The rows of {earlier.where} are {kind}s. Append with --rows {kind}.")
        rows = kind
    containers = [_container(each, rows, chosen) for each in inputs]
    layouts = [container.layout for container in containers]
    earlier_ids = earlier.ids if earlier is not None and earlier.roles.id else []
    _number_on(layouts, earlier_ids)
    form = _shared_form(layouts)
    parts = []
    for each, container in zip(inputs, containers, strict=True):
        runs = form.runs(container.layout.episodes, str(each))
        parts.append(ArrayPart(container.opener, form, runs, each.name, each.files))
        if container.is_sequential:
            parts[-1].rows = None
    episodes = [each for layout in layouts for each in layout.episodes]
    # The steps of flat arrays have no id, and the reader finds their ends by the flags.
    details = Details(episode_lengths=[each.steps for each in episodes] if form.roles.id else [])
    roles = replace(form.roles, flags=sorted({name for each in layouts for name in each.flags}))
    metadata = Metadata(list(starmap(_entry, enumerate(containers))), roles.to_json())
    split = Split(
        *key,
        parts,
        form.schema,
        attachments=metadata.attachments(partial(_write_archive, containers)),
        group_bytes=ROW_GROUP_BYTES if form.by_step else _EPISODE_GROUP_BYTES,
        details=details,
    )
    return split, [*_warnings(form), *_shared_ids(key[1], episodes, earlier_ids)]


def _number_on(layouts: Sequence[Layout], earlier: Sequence[Any]) -> None:
    """Episodes without ids of their own follow the highest id before them."""
    first = _after(earlier)
    for layout in layouts:
        if layout.is_counted and first:
            layout.episodes = [
                replace(episode, attributes={**episode.attributes, ID: number})
                for number, episode in enumerate(layout.episodes, first)
            ]
        first = max(first, _after([episode.attributes.get(ID) for episode in layout.episodes]))


def _shared_ids(split: str, episodes: Sequence[Episode], earlier: Sequence[Any]) -> Iterator[str]:
    new = [repr(as_json(each.attributes[ID], ID)) for each in episodes if ID in each.attributes]
    counts = Counter([*map(repr, earlier), *new])
    if shared := [each for each in dict.fromkeys(new) if counts[each] > 1]:
        yield (
            f"Several episodes of split {split!r} have the same id: {listed(shared)}. "
            "hfx.episodes.read cannot tell those apart, but hfx.episodes.open goes by position."
        )


def _after(ids: Sequence[Any]) -> int:
    return max((int(each) + 1 for each in ids if isinstance(each, Integral)), default=0)


def _shared_form(layouts: Sequence[Layout]) -> RowForm:
    """Also tells each episode its steps, which depend on what the arrays are in all of them."""
    if len(kinds := {layout.by_step for layout in layouts}) > 1:
        raise HfxError("Some of the files hold episodes and others steps. Pass --rows.")
    by_step = kinds.pop()
    episodes = without_gaps([each for layout in layouts for each in layout.episodes], by_step)
    lengths, untimed = timeline([each.sizes for each in episodes])
    episodes = [replace(each, steps=steps) for each, steps in zip(episodes, lengths, strict=True)]
    rest = iter(episodes)
    for layout in layouts:
        layout.episodes = list(islice(rest, len(layout.episodes)))
    return row_form(episodes, by_step, untimed)


def _container(each: Input, rows: str | None, chosen: Sequence[str]) -> _Container:
    raw, metadata = _opener(each)
    location = Location(str(each), each.name)
    opener = partial(_explained, raw, location, each.files[:1])
    with opener() as tree:
        layout = find_layout(tree, location, rows, chosen)
        described = minari.read_json(metadata) if metadata else None
    if described and described.get("total_episodes", 0) > len(layout.episodes):
        raise HfxError(
            f"{metadata} counts {described['total_episodes']:,} episodes, but only "
            f"{len(layout.episodes):,} are there. Download the dataset again."
        )
    return _Container(each.name, opener, layout, described, tree.sequential)


def _opener(each: Input) -> tuple[Opener, File | None]:
    """How to open an input, and its Minari metadata if it has any."""
    first = each.files[0]
    inside = {file.name.removeprefix(each.path).lstrip("/"): file for file in each.files}
    if each.format == "minari" and minari.METADATA in inside:
        metadata = inside[minari.METADATA]
        if main := inside.get(minari.MAIN_DATA):
            return partial(minari.open_minari_hdf5, main, metadata), metadata
        return partial(minari.open_minari_tables, each.files, metadata), metadata
    if each.format == "minari" or posixpath.basename(first.name) == minari.MAIN_DATA:
        name = posixpath.join(posixpath.dirname(first.name), minari.METADATA)
        beside = File(first.folder, name, info) if (info := first.folder.info(name)) else None
        return partial(minari.open_minari_hdf5, first, beside), beside
    if each.format == "zarr" and first.name != each.path:
        nodes = [name for name in inside if posixpath.basename(name) in NODE_FILES]
        return partial(open_zarr_folder, each.folder.at(each.path), nodes), None
    return partial(_SINGLE_FILES[each.format or ""], first), None


@contextmanager
def _explained(opener: Opener, location: Location, files: Sequence[File]) -> Iterator[Tree]:
    """Each library has errors of its own for a damaged file."""
    try:
        with opener() as tree:
            yield with_frames(tree, location)
    except HfxError:
        raise
    except Exception as error:
        for file in files:
            file.refuse_lfs_pointer()
        raise HfxError(
            f"{location.where} cannot be read: it is cut short, damaged, or needs a codec that is "
            f"not installed. ({type(error).__name__}: {error})"
        ) from error


def _entry(index: int, container: _Container) -> Entry:
    """All that is not row data. `index` keeps its arrays apart from those of other files."""
    layout = container.layout
    for path, leaf in layout.other_arrays.items():
        arrow_dtype(leaf.dtype, path)
        if leaf.varies:
            raise HfxError(
                f"The array {path!r} has items of varying length, which only rows can hold."
            )
    return {
        "source": container.name,
        "layout": layout.name,
        "rows": "step" if layout.by_step else "episode",
        "row_count": sum(each.steps if layout.by_step else 1 for each in layout.episodes),
        "minari": container.minari,
        "attributes": {
            path: {name: as_json(given, name) for name, given in attributes.items()}
            for path, attributes in layout.attributes.items()
        },
        "attribute_dtypes": {
            path: dtypes
            for path, attributes in layout.attributes.items()
            if (dtypes := _dtypes(attributes))
        },
        "arrays": {path: f"{index}/{path}" for path in layout.other_arrays},
    }


def _dtypes(attributes: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: given.dtype.str
        for name, given in attributes.items()
        if isinstance(given, np.ndarray | np.generic) and given.dtype.kind != "O"
    }


def _write_archive(containers: Sequence[_Container], file: Any) -> None:
    """An npz file, in pieces, so that no large array is held whole."""
    with zipfile.ZipFile(file, "w") as archive:
        for index, container in enumerate(containers):
            if not container.layout.other_arrays:
                continue
            with container.opener() as tree:
                for path, leaf in container.layout.other_arrays.items():
                    entry = zipfile.ZipInfo(f"{index}/{path}.npy")
                    with archive.open(entry, "w", force_zip64=True) as member:
                        _write_array(member, tree, path, leaf)


def _write_array(member: Any, tree: Tree, path: str, leaf: Leaf) -> None:
    if leaf.dtype in ("string", "binary") or math.prod(leaf.shape) <= _VALUES_AT_ONCE:
        array = tree.read(path)
        if array.dtype.kind in "OT":  # Fixed widths need no pickle.
            array = np.array(array.tolist(), str if leaf.dtype == "string" else bytes)
        npy.write_array(member, array.view(array.dtype.str), allow_pickle=False)
        return
    dtype = np.dtype(leaf.dtype)
    header = {"descr": dtype.str, "fortran_order": False, "shape": leaf.shape}
    npy.write_array_header_2_0(member, header)
    step = max(1, _VALUES_AT_ONCE // math.prod(leaf.shape[1:]))
    for start in range(0, leaf.shape[0], step):
        rows = tree.read(path, slice(start, min(start + step, leaf.shape[0])))
        member.write(rows.astype(dtype, copy=False).tobytes())


def _warnings(form: RowForm) -> Iterator[str]:
    for name, column in form.arrays.items():
        if column.is_promoted:
            yield f"The array {name!r} has several dtypes, and is stored as {column.dtype}."
    for name, attribute in form.attributes.items():
        if attribute.spec != attribute.inferred:
            yield f"No one type holds the attribute {name!r}, so it is stored as JSON text."


def _describe(splits: Sequence[Split], formats: set[str], _: object) -> Description:
    has_episodes = any(split.schema and "id" in split.schema.spec for split in splits)
    problems = ["It fails on most such files, or loses the episodes without an error."]
    return Description(
        f"arrays ({', '.join(sorted(formats))})",
        problems if formats != {"hdf5"} or has_episodes else [],
        "It reads only HDF5 arrays of one length, and none of their attributes.",
    )


def _zarr_folders(files: Listing) -> Iterator[str]:
    return (folder for folder, base in map(posixpath.split, files) if base in NODE_FILES)


def _minari_folders(files: Listing) -> Iterator[str]:
    firsts = (minari.MAIN_DATA, "0/part-0.arrow", "0/part-0.parquet")
    for folder, base in map(posixpath.split, files):
        if base == minari.METADATA and any(posixpath.join(folder, n) in files for n in firsts):
            yield folder


_arrays = partial(Format, source=array_source, describe=_describe, options=("rows", "arrays"))

# npz comes before Zarr, whose signature is that of any zip file.
ARRAYS = [
    _arrays("hdf5", suffix=r"\.(h5|hdf5|hdf|he5)", signature=rb"\x89HDF"),
    _arrays("npz", suffix=r"\.npz", signature=rb"(?s)PK\x03\x04.{26}[^\0]*?\.npy"),
    _arrays("zarr", suffix=r"\.zarr\.zip", signature=rb"PK\x03\x04", folders=_zarr_folders),
    _arrays("safetensors", suffix=r"\.safetensors"),
    _arrays(
        "minari",
        folders=_minari_folders,
        config_of=lambda each: each.name.removesuffix("/data").replace("/", "-"),
    ),
]
