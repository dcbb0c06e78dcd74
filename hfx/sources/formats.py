"""Tell the format of a file or folder, and data from what only lies beside it."""

import json
import posixpath
import re

from hfx.errors import HfxError
from hfx.format.names import INFO, PRIVATE
from hfx.sources.arrays.zarr import NODE_FILES
from hfx.sources.json.inflate import COMPRESSED
from hfx.sources.naming import SPLIT_WORDS
from hfx.targets.base import File, Listing

_SUFFIXES = {
    "json": rf"\.(json|jsonl|ndjson)({COMPRESSED})?",
    "parquet": r"\.(parquet|parq|pq)",
    "hdf5": r"\.(h5|hdf5|hdf|he5)",
    "zarr": r"\.zarr\.zip",
    "safetensors": r"\.safetensors",
    "npz": r"\.npz",
}
_SIGNATURES = {
    "parquet": rb"PAR1",
    "hdf5": rb"\x89HDF",
    "npz": rb"(?s)PK\x03\x04.{26}[^\0]*?\.npy",
    "zarr": rb"PK\x03\x04",
}
FORMATS = (*_SUFFIXES, "minari")
OTHER_FORMATS = "For CSV, images and the like, use hfx.save(load_dataset(...), dest)."
_DESCRIPTIONS = {INFO, "dataset_infos.json", "config.json", "metadata.json"}
_SMALL = 1 << 20


def bundles_in(files: Listing) -> dict[str, str | None]:
    """The folders that are one thing: Zarr stores, Minari datasets and earlier exports."""
    bundles: dict[str, str | None] = {}
    for name in files:
        folder, base = posixpath.split(name)
        if base in NODE_FILES:
            bundles[folder] = "zarr"
        elif posixpath.basename(folder) == PRIVATE and folder != PRIVATE:
            bundles[posixpath.dirname(folder)] = None
        elif base == "metadata.json" and any(
            posixpath.join(folder, first) in files
            for first in ("main_data.hdf5", "0/part-0.arrow", "0/part-0.parquet")
        ):
            bundles[folder] = "minari"
    return bundles


def is_description(file: File, has_others: bool) -> bool:
    """Whether a file only sits beside the data: hidden, or one JSON object among other files."""
    base = posixpath.basename(file.name)
    if base.startswith("."):
        return True
    if not base.lower().endswith(".json") or not (has_others or base.lower() in _DESCRIPTIONS):
        return False
    if posixpath.splitext(base)[0].lower() in SPLIT_WORDS:  # A split of one row.
        return False
    try:
        return file.info.size < _SMALL and isinstance(json.loads(file.head(_SMALL)), dict)
    except (ValueError, RecursionError):
        return False


def is_metadata(path: str) -> bool:
    """Whether stock would take a file for the labels of the media beside it."""
    return posixpath.basename(path).startswith("metadata.")


def format_of(name: str) -> str | None:
    return next((f for f, end in _SUFFIXES.items() if re.search(f"(?i){end}$", name)), None)


def sniff(file: File) -> str:
    """The format by the first bytes, for a file whose name does not tell."""
    head = file.head(1024)
    if found := next((name for name, sign in _SIGNATURES.items() if re.match(sign, head)), None):
        return found
    raise HfxError(
        f"The name of {file} does not tell a format that convert takes. If it is one, pass "
        f"--format {'|'.join(FORMATS)}. {OTHER_FORMATS}"
    )
