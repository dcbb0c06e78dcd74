"""Choose the features of arrays and attributes, and turn numpy into Arrow without Python lists."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data.arrow.reshape import conform
from hfx.data.spec import Spec, list_of, value
from hfx.sources.arrays.tree import Array, Leaf, dtype_name
from hfx.sources.json.build import build_array
from hfx.sources.json.types import JsonTypes, with_text_as_strings

_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_TIMES = re.compile(r"(datetime|timedelta)64\[(s|ms|us|ns)\]")


def arrow_dtype(dtype: str, name: str) -> str:
    if _NUMERIC.fullmatch(dtype) or dtype in ("string", "binary", "jpeg"):
        return dtype
    if match := _TIMES.fullmatch(dtype):
        return f"{'timestamp' if match[1] == 'datetime' else 'duration'}[{match[2]}]"
    raise HfxError(
        f"The array {name!r} has the dtype {dtype}, which Parquet and `datasets` cannot hold. "
        "Store it with another dtype."
    )


@dataclass(frozen=True)
class Column:
    """A leaf as all episodes have it. A size is None where it varies."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    ragged: bool
    is_optional: bool
    is_promoted: bool
    # Whether its first axis is time, so that it can be cut into steps.
    is_timed: bool = False

    @classmethod
    def of(cls, name: str, leaves: Sequence[Leaf], is_optional: bool, is_timed: bool) -> "Column":
        dtypes = sorted({leaf.dtype for leaf in leaves})
        for dtype in dtypes:
            arrow_dtype(dtype, name)
        forms = {(len(leaf.shape), leaf.ragged) for leaf in leaves}
        if len(forms) > 1 or (len(dtypes) > 1 and not all(map(_NUMERIC.fullmatch, dtypes))):
            seen = sorted({f"{leaf.dtype} in {len(leaf.shape)} dimensions" for leaf in leaves})
            raise HfxError(
                f"The array {name!r} differs between episodes: {', '.join(seen)}. Leave it out "
                "of the rows with --arrays."
            )
        sizes = zip(*(leaf.shape for leaf in leaves), strict=True)
        shape = tuple(
            each[0] if axis and len(set(each)) == 1 else None for axis, each in enumerate(sizes)
        )
        dtype = dtypes[0] if len(dtypes) == 1 else np.result_type(*dtypes).name
        return cls(name, dtype, shape, leaves[0].ragged, is_optional, len(dtypes) > 1, is_timed)

    def spec(self, by_step: bool) -> Spec:
        """The feature of a whole episode's array, or of one step's."""
        shape = self.shape[1:] if by_step and self.is_timed else self.shape
        dtype = arrow_dtype(self.dtype, self.name)
        # `datasets` cannot give out a null ArrayND, nor one of text.
        is_plain = _NUMERIC.fullmatch(dtype) and not (self.ragged or self.is_optional)
        if is_plain and 2 <= len(shape) <= 5 and all(shape[1:]) and shape[0] != 0:
            return {"shape": list(shape), "dtype": dtype, "_type": f"Array{len(shape)}D"}
        spec = {"_type": "Image"} if dtype == "jpeg" else value(dtype)
        for size in reversed((*shape, *[None] * self.ragged)):
            spec = list_of(spec, size or -1)
        return spec

    def to_arrow(self, array: Array, target: pa.DataType) -> pa.Array:
        """One row for each item along the first axis."""
        flat = array.ravel()
        if self.ragged:
            lengths = np.fromiter(map(len, flat), np.int64, len(flat))
            items = self._values(np.concatenate(flat) if len(flat) else np.empty(0, self.dtype))
            values = pa.ListArray.from_arrays(pa.array(np.cumsum([0, *lengths]), pa.int32()), items)
        else:
            values = self._values(flat)
        for axis in range(array.ndim - 1, 0, -1):
            offsets = (
                np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
            )
            values = pa.ListArray.from_arrays(pa.array(offsets), values)
        return conform(values, target)

    def _values(self, flat: Array) -> pa.Array:
        if self.dtype == "jpeg":
            frames = [pa.array(flat, pa.binary()), pa.nulls(len(flat), pa.string())]
            return pa.StructArray.from_arrays(frames, names=["bytes", "path"])
        if self.dtype in ("string", "binary"):  # As objects: Arrow cuts fixed widths at a zero.
            return pa.array(flat.astype(object), pa.type_for_alias(self.dtype))
        native = flat.astype(self.dtype, copy=False)
        if self.is_promoted and not np.array_equal(native.astype(flat.dtype), flat, equal_nan=True):
            raise HfxError(
                f"The array {self.name!r} has several dtypes, and {self.dtype} cannot hold all "
                "its values. Leave it out of the rows with --arrays."
            )
        return pa.array(native)


@dataclass(frozen=True)
class AttributeColumn:
    """An attribute as all episodes have it."""

    name: str
    # JSON_TEXT where no one type holds the values.
    recipe: Spec
    # Whether the values have one numpy dtype, which the column keeps.
    is_native: bool

    @classmethod
    def of(cls, name: str, values: Iterable[Any]) -> "AttributeColumn":
        present = [given for given in values if given is not None]
        forms = {_native_form(given) for given in present}
        if len(forms) == 1 and (form := forms.pop()):
            spec = value(arrow_dtype(form[0], name))
            for _ in range(form[1]):
                spec = list_of(spec)
            return cls(name, spec, True)
        shape = JsonTypes.of([{name: as_json(given, name)} for given in present])
        return cls(name, shape.recipe.get(name, value("null")), False)

    @property
    def spec(self) -> Spec:
        return with_text_as_strings(self.recipe)

    def to_arrow(self, given: Any, target: pa.DataType) -> pa.Array:
        if self.is_native and given is not None:
            array = np.asarray(given, object if isinstance(given, bytes) else None)[None]
            dtype = "binary" if isinstance(given, bytes) else dtype_name(array.dtype)
            return Column(self.name, dtype, (), False, False, False).to_arrow(array, target)
        return build_array([as_json(given, self.name)], self.recipe, target, self.name)


def as_json(given: Any, name: str) -> Any:
    """An attribute in plain Python."""
    if isinstance(given, np.ndarray | np.generic):
        if given.dtype.kind != "O":
            arrow_dtype(dtype_name(given.dtype), name)
        given = given.astype(np.int64).tolist() if given.dtype.kind in "mM" else given.tolist()
    if isinstance(given, list | tuple):
        return [as_json(item, name) for item in given]
    if isinstance(given, bytes):
        return given.decode(errors="surrogateescape")
    if given is None or isinstance(given, str | int | float | dict):
        return given
    raise HfxError(f"The attribute {name!r} is a {type(given).__name__}, which cannot be kept.")


def _native_form(given: Any) -> tuple[str, int] | None:
    if isinstance(given, np.ndarray | np.generic) and given.dtype.kind != "O":
        return dtype_name(given.dtype), given.ndim
    return ("binary", 0) if isinstance(given, bytes) else None
