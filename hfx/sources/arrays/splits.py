"""Array files as splits."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from hfx.common.errors import HfxError
from hfx.sources.arrays import minari
from hfx.sources.arrays.extras import Container, attachments_for
from hfx.sources.arrays.hdf5 import open_hdf5
from hfx.sources.arrays.layouts import find_layout
from hfx.sources.arrays.npz import open_npz
from hfx.sources.arrays.part import ArrayPart, Opener, RowForm, row_form, runs_of
from hfx.sources.arrays.safetensors import open_safetensors
from hfx.sources.arrays.tree import Tree
from hfx.sources.arrays.zarr import NODE_FILES, open_zarr_folder, open_zarr_zip
from hfx.sources.base import ROW_GROUP_BYTES, Source, Split
from hfx.sources.entry import Groups, Input, Request
from hfx.stores.base import File

# Small row groups make one episode cheap to fetch.
_EPISODE_GROUP_BYTES = 2 << 20
_SINGLE_FILES = {
    "hdf5": open_hdf5,
    "npz": open_npz,
    "safetensors": open_safetensors,
    "zarr": open_zarr_zip,
}


def array_source(groups: Groups, request: Request) -> Source:
    rows, arrays = request.options.get("rows"), request.options.get("arrays")
    if rows not in (None, "episode", "step"):
        raise HfxError(f"rows={rows!r} is neither 'episode' nor 'step'.")
    chosen = [arrays] if isinstance(arrays, str) else list(arrays or ())
    splits: list[Split] = []
    warnings: dict[str, None] = {}
    for key, inputs in groups.items():
        surveyed = [_survey(each, rows, chosen) for each in inputs]
        containers = [container for container, _ in surveyed]
        if len(kinds := {container.layout.by_step for container in containers}) > 1:
            raise HfxError("Some of the files hold episodes and others steps. Pass --rows.")
        by_step = kinds.pop()
        form = row_form([each for c in containers for each in c.layout.episodes], by_step)
        warnings |= dict.fromkeys(_warnings(form))
        parts = []
        for each, (container, sequential) in zip(inputs, surveyed, strict=True):
            runs = runs_of(container.layout.episodes, by_step)
            parts.append(ArrayPart(container.opener, form, runs, each.name, each.files))
            if sequential:
                parts[-1].rows = None
        group_bytes = ROW_GROUP_BYTES if by_step else _EPISODE_GROUP_BYTES
        extras = attachments_for(containers)
        splits.append(Split(*key, parts, form.schema, attachments=extras, group_bytes=group_bytes))
    return Source(splits, warnings=list(warnings))


def _survey(each: Input, rows: str | None, chosen: Sequence[str]) -> tuple[Container, bool]:
    raw, metadata = _opener(each)
    opener = partial(_explained, raw, str(each), each.files[:1])
    with opener() as tree:
        layout = find_layout(tree, str(each), rows, chosen)
        described = minari.read_json(metadata) if metadata else None
    if described and described.get("total_episodes", 0) > len(layout.episodes):
        raise HfxError(
            f"{metadata} counts {described['total_episodes']:,} episodes, but only "
            f"{len(layout.episodes):,} are there. Download the dataset again."
        )
    return Container(each.name, opener, layout, described), tree.sequential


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
def _explained(opener: Opener, where: str, files: Sequence[File]) -> Iterator[Tree]:
    """Each library has errors of its own for a damaged file."""
    try:
        with opener() as tree:
            yield tree
    except HfxError:
        raise
    except Exception as error:
        for file in files:
            file.refuse_lfs_pointer()
        raise HfxError(
            f"{where} cannot be read: it is cut short, damaged, or needs a codec that is not "
            f"installed. ({type(error).__name__}: {error})"
        ) from error


def _warnings(form: RowForm) -> Iterator[str]:
    for name, column in form.arrays.items():
        if column.is_promoted:
            yield f"The array {name!r} has several dtypes, and is stored as {column.dtype}."
    for name, attribute in form.attributes.items():
        if attribute.spec != attribute.recipe:
            yield f"No one type holds the attribute {name!r}, so it is stored as JSON text."
