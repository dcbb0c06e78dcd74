"""The columns that Hive-style folders, such as `lang=de/year=2024/`, hold for their files."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from hfx.sources.naming import SPLIT_WORDS

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partitions(paths: Sequence[str], *, split_is_named: bool) -> dict[str, dict[str, pa.Scalar]]:
    """By path. A column is text, unless every value of it is an integer without leading zeros."""
    found = {path: _pairs(path, split_is_named) for path in paths}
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


def _pairs(path: str, split_is_named: bool) -> dict[str, str | None]:
    folders = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(name): None if text == _NULL else unquote(text)
        for name, equals, text in folders
        if name and equals
        if not (split_is_named and name.lower() == "split" and text.lower() in SPLIT_WORDS)
    }
