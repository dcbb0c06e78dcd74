"""Remember which export a dataset was opened from, also after a `map` has copied its rows.

Its info is all that such a dataset inherits. So one of the texts there carries the mark, and
still compares, prints and saves as the plain text that it is.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, NamedTuple

from datasets import DatasetInfo

from hfx.format.names import Key
from hfx.stores.base import File


class OpenedSplit(NamedTuple):
    """A split of an export, as it was when a dataset was opened from it."""

    address: str
    key: Key
    rows: int
    # One of its shards, which tells how private they are.
    shard: File
    attachments: Sequence[File] = ()
    columns: Sequence[str] = ()
    is_converted: bool = False


class _MarkedText(str):
    """A text that knows the splits that its dataset came from."""

    origins: Sequence[OpenedSplit] = ()

    def __deepcopy__(self, memo: object) -> "_MarkedText":
        return self


def mark(info: Any, origins: Iterable[OpenedSplit]) -> None:
    info.homepage = _MarkedText(info.homepage or "")
    info.homepage.origins = list({(each.address, each.key): each for each in origins}.values())


def origins_of(info: Any) -> Sequence[OpenedSplit]:
    return info.homepage.origins if isinstance(info.homepage, _MarkedText) else ()


def _keeping_marks(merge: Callable[[Any, Any], Any]) -> Any:
    @wraps(merge)
    def from_merge(cls: Any, dataset_infos: Sequence[Any]) -> Any:
        merged = merge(cls, dataset_infos)
        if origins := [each for info in filter(None, dataset_infos) for each in origins_of(info)]:
            mark(merged, origins)
        return merged

    return classmethod(from_merge)


# Concatenating and interleaving would keep the first dataset's mark, or none.
DatasetInfo.from_merge = _keeping_marks(DatasetInfo.from_merge.__func__)
