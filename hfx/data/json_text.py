"""Write values as JSON text from which they come back exactly."""

import json
import math
import re
from array import array
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from hfx.data import compat

_NESTED_FLOAT = re.compile(r"[:,\[]-?(\d+[.e]|Infinity)")
# The decoder of `datasets` takes no more digits before the point.
_MOST_DIGITS = 18
_ARRAYS = (np.ndarray, np.generic, array)


class Number(float):
    """A JSON number with a fraction or exponent, that remembers how it was written."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number


def as_written(given: Any) -> str:
    """For a string column: each number keeps the digits that its file had."""
    return _compact(given, _own_spelling)


def for_json_feature(given: Any) -> str:
    """For a `Json` column: each float is spelled so that `datasets` decodes it exactly."""
    return _compact(given, _spelling_for_stock)


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _compact(given: Any, spell: Callable[[float], str]) -> str:
    if isinstance(given, _ARRAYS):
        given = _from_array(given)
    if isinstance(given, float):
        return spell(given)
    text = _ENCODER.encode(given)
    if not (isinstance(given, dict | list) and _NESTED_FLOAT.search(text)):
        return text
    if isinstance(given, list):
        return "[" + ",".join(_compact(item, spell) for item in given) + "]"
    members = (f"{_ENCODER.encode(str(k))}:{_compact(v, spell)}" for k, v in given.items())
    return "{" + ",".join(members) + "}"


def _own_spelling(number: float) -> str:
    return number.text if isinstance(number, Number) else _ENCODER.encode(number)


def _spelling_for_stock(number: float) -> str:
    # Zero stays out of the cache, where 0.0 and -0.0 would be one key.
    return _exact_spelling(number) if number and math.isfinite(number) else _own_spelling(number)


@lru_cache(1 << 16)
def _exact_spelling(number: float) -> str:
    """`datasets` reads 0.7 as 0.7000000000000001, but 700000e-6 as 0.7. So the point is moved.

    Every spelling has the same decimal value, which any exact parser reads as the same float.
    """
    usual = float.__repr__(number)
    if compat.decoded_by_stock(usual) == number:
        return usual
    sign, digits, last = Decimal(usual).as_tuple()
    first = int(last) + len(digits) - 1
    for exponent in range(first, first - _MOST_DIGITS, -1):
        text = f"{Decimal((sign, digits, int(last) - exponent)):f}e{exponent}"
        if compat.decoded_by_stock(text) == number:
            return text
    return usual


def _from_array(given: Any) -> Any:
    if not isinstance(given, _ARRAYS) or np.asarray(given).dtype.kind not in "biufUO":
        raise TypeError(f"JSON cannot hold a {type(given).__name__}")
    return given.tolist()


_ENCODER = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), check_circular=False, default=_from_array
)
