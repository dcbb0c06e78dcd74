"""The containers of arrays as entries of the registry."""

import posixpath
from collections.abc import Iterator, Sequence
from functools import partial

from hfx.sources.arrays import minari
from hfx.sources.arrays.splits import array_source
from hfx.sources.arrays.zarr import NODE_FILES
from hfx.sources.base import Split
from hfx.sources.entry import Description, Format
from hfx.stores.base import Listing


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
