"""Find the types of rows that come as Python objects."""

import datetime
import decimal
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import chat, compat
from hfx.data.from_arrow import spec_of
from hfx.data.spec import (
    NULL,
    ConflictError,
    Spec,
    join,
    list_of,
    value,
)

_SCALARS = {str, int, float, bool, bytes, type(None)}
_UNSIGNED = "uint64"
MISFITS = (pa.ArrowException, TypeError, ValueError, OverflowError, KeyError, AttributeError)

Example = Mapping[str, Any]


class ExampleWalk:
    """Walks an example once. Examples of one form have one type, so few need a closer look."""

    def __init__(self) -> None:
        self.size = 0

    def of(self, given: Any) -> tuple[Any, Hashable]:
        """The value in plain Python, and its form."""
        own: Any = type(given)
        if own in _SCALARS:
            self.size += len(given) if own in (str, bytes) else 8
            return given, _UNSIGNED if own is int and given >= 2**63 else own
        if isinstance(given, Mapping):
            pairs = {name: self.of(child) for name, child in given.items()}
            form = tuple((name, pair[1]) for name, pair in pairs.items())
            return {name: pair[0] for name, pair in pairs.items()}, form
        if isinstance(given, list | tuple):
            if (kinds := frozenset(map(type, given))) <= {int, float, bool}:
                self.size += 8 * len(given)
                return list(given), (kinds, int in kinds and max(given) >= 2**63)
            items = [self.of(item) for item in given]
            return [item for item, _ in items], frozenset(form for _, form in items)
        if isinstance(given, np.ndarray) and given.dtype != object:
            self.size += given.nbytes
            return compat.python_objects(given), (given.dtype.kind, given.itemsize, given.ndim)
        if _is_image(given):
            self.size += given.width * given.height * len(given.getbands())
            # `datasets` would save a decoded JPEG as JPEG again, which changes its pixels.
            lossy = given.format not in (None, "PNG") and not getattr(given, "filename", "")
            return given.copy() if lossy else given, "image"
        if isinstance(given, decimal.Decimal):
            return given, (own, given.adjusted(), given.as_tuple().exponent)
        if isinstance(given, np.generic | datetime.date | datetime.time):
            return given, (own, str(getattr(given, "tzinfo", "")))
        self.size += 1 << 16
        plain = compat.python_objects(given)
        return (given, own.__name__) if type(plain) is own else self.of(plain)


class ExampleTypes(chat.Widener):
    """The types of examples, whose lists may hold objects of several forms."""

    def of(self, example: Example, row: int) -> Spec:
        try:
            return self._spec(example, "", False)
        except ConflictError as conflict:
            raise conflict_error(conflict, row) from None
        except _UnknownError as unknown:
            raise HfxError(
                f"Column {unknown.args[0]!r} in row {row:,} has no Arrow type ({unknown.args[1]}). "
                "Give the stream features=."
            ) from None

    def _spec(self, given: Any, path: str, in_chat: bool) -> Spec:
        if isinstance(given, Mapping):
            if not all(isinstance(name, str) for name in given):
                raise _UnknownError(path, "its keys are not strings")
            if in_chat and not given and compat.HAS_JSON_FEATURE:
                return self.as_json(path)
            return {
                name: self._spec(child, join(path, name), in_chat or chat.holds_tools(name))
                for name, child in given.items()
            }
        if isinstance(given, list):
            items = {ExampleWalk().of(one)[1]: one for one in given}.values()
            in_chat = in_chat or any(
                isinstance(one, dict) and chat.is_message(one) for one in items
            )
            item, path = NULL, f"{path}[]"
            for one in items:
                item = self.widen(item, self._spec(one, path, in_chat), path, in_chat)
            return list_of(item)
        if _is_image(given):
            return {"_type": "Image"}
        if type(given) is int and 2**63 <= given < 2**64:
            return value(_UNSIGNED)
        try:
            return spec_of(pa.array([given]).type, None, path)
        except MISFITS as error:
            raise _UnknownError(path, error) from None


class _UnknownError(Exception):
    """The path of a value that has no Arrow type, and the reason."""


def conflict_error(conflict: ConflictError, row: int) -> HfxError:
    return HfxError(
        f"In row {row:,} of the stream, {conflict} as before. Make the values one type, or give "
        "the stream features=."
    )


def _is_image(given: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(given, pillow.Image)
