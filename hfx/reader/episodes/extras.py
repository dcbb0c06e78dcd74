"""Read what was not row data. Each call that added rows left a description, and perhaps arrays."""

import json
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from hfx.common.errors import HfxError
from hfx.common.threads import map_io
from hfx.stores.base import File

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
