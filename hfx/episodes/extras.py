"""Keep what is not row data as attachments, and read it back. docs/episodes.md describes them."""

import json
import math
import posixpath
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from hfx.common.errors import HfxError
from hfx.common.threads import map_io
from hfx.episodes.layouts import EpisodeLayout
from hfx.episodes.model import Roles
from hfx.episodes.rows import Opener, arrow_dtype, as_json
from hfx.episodes.tree import Leaf, Tree
from hfx.sources.base import Attachment
from hfx.stores.base import File

_VALUES_AT_ONCE = 1 << 22


class Container(NamedTuple):
    """One input file or folder, with what was found in it."""

    name: str
    opener: Opener
    layout: EpisodeLayout
    # Minari's own metadata.json.
    minari: Mapping[str, Any] | None


def attachments_for(containers: Sequence[Container], roles: Roles) -> list[Attachment]:
    described = [_described(index, container) for index, container in enumerate(containers)]
    text = json.dumps({"sources": described, "columns": roles.to_json()}, indent=1).encode()
    found = [Attachment(METADATA_FILE, lambda file: file.write(text))]
    if any(container.layout.other_arrays for container in containers):
        found.append(Attachment(ARRAYS_FILE, partial(_write_archive, containers)))
    return found


def _described(index: int, container: Container) -> dict[str, Any]:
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


def _write_archive(containers: Sequence[Container], file: Any) -> None:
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
    npy.write_array_header_2_0(
        member, {"descr": dtype.str, "fortran_order": False, "shape": leaf.shape}
    )
    step = max(1, _VALUES_AT_ONCE // math.prod(leaf.shape[1:]))
    for start in range(0, leaf.shape[0], step):
        rows = tree.read(path, slice(start, min(start + step, leaf.shape[0])))
        member.write(rows.astype(dtype, copy=False).tobytes())


METADATA_FILE, ARRAYS_FILE = "metadata.json", "arrays.npz"


def descriptions(attachments: Sequence[File]) -> list[dict[str, Any]]:
    return map_io(_parsed, [file for file in attachments if _is(file, METADATA_FILE)])


def sources(attachments: Sequence[File]) -> list[dict[str, Any]]:
    """One dict for each source file, with its attributes in their dtypes and its arrays."""
    calls, found = iter(descriptions(attachments)), []
    latest: list[dict[str, Any]] = []
    for file in attachments:
        if _is(file, METADATA_FILE):
            found += (latest := next(calls)["sources"])
        elif _is(file, ARRAYS_FILE):
            with file.open() as stream, np.load(stream, allow_pickle=False) as archive:
                for each in latest:
                    each["arrays"] = {node: archive[key] for node, key in each["arrays"].items()}
    for source in found:
        for node, dtypes in source.pop("attribute_dtypes").items():
            attributes = source["attributes"][node]
            attributes |= {key: _typed(attributes[key], dtype) for key, dtype in dtypes.items()}
    return found


def _is(file: File, name: str) -> bool:
    return posixpath.basename(file.name) == name


def _parsed(file: File) -> dict[str, Any]:
    try:
        return dict(json.loads(file.head()))
    except ValueError as error:
        file.refuse_lfs_pointer()
        raise HfxError(f"{file} is damaged. Restore it from a copy. ({error})") from error


def _typed(given: Any, dtype: str) -> Any:
    if np.dtype(dtype).kind == "S":
        given = np.char.encode(given, "utf-8", "surrogateescape")
    return np.asarray(given, dtype)[()]
