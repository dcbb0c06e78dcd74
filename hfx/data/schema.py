"""A split's features, with the Arrow types in which its rows travel and are stored."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint
from hfx.data import compat
from hfx.data.batches import is_view_type
from hfx.data.reshape import is_list_type, plain_type
from hfx.data.spec import (
    MEDIA,
    Spec,
    for_footer,
    has_media,
    has_rules,
    is_array,
    is_list,
    is_struct,
    join,
    kind,
    list_of,
    modernize,
    transform,
    value,
    walk,
    width_of,
    with_text_as_strings,
)

# pyarrow's dataset scanner, which stock `load_dataset` reads with, adds columns of these names.
_RESERVED_COLUMNS = ("__filename", "__fragment_index", "__batch_index", "__last_in_fragment")
MAX_DECIMAL_DIGITS = 76

# What Parquet lacks is stored as a wider type. The card's features make stock cast it back.
_STORED_DTYPES = {
    "timestamp[s]": "timestamp[ms]",
    "time32[s]": "time32[ms]",
    "date64": "int64",
    "string_view": "string",
    "binary_view": "binary",
}


@dataclass(frozen=True, eq=False)
class Schema:
    """Features, equal to others of the same types in the same order."""

    spec: Spec

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, (self.spec,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def key(self) -> str:
        """Equal for equal features in the same order."""
        spec = transform(self.spec, lambda n: n if is_struct(n) else dict(sorted(n.items())))
        return fingerprint(spec)

    @cached_property
    def features(self) -> Any:
        return compat.with_exact_json(compat.features_of(self.spec))

    @cached_property
    def arrow(self) -> pa.Schema:
        return _arrow_schema(self)

    @cached_property
    def has_media(self) -> bool:
        return has_media(self.spec)

    @cached_property
    def width(self) -> int:
        return width_of(self.spec)

    @cached_property
    def ruled_columns(self) -> list[str]:
        return [name for name, child in self.spec.items() if has_rules(child)]

    @cached_property
    def stored_spec(self) -> Spec:
        return transform(self.spec, _stored)

    @cached_property
    def stored(self) -> pa.Schema:
        """The schema of the Parquet files."""
        return Schema(self.stored_spec).arrow.with_metadata(metadata_of(self.stored_spec))

    def empty_table(self) -> pa.Table:
        """Arrow's own fails on Json or an array feature inside a list or a struct."""
        return pa.table([pa.nulls(0, each) for each in self.arrow.types], schema=self.arrow)

    def only(self, names: Iterable[str]) -> "Schema":
        return Schema({name: self.spec[name] for name in names})

    def require_storable(self) -> None:
        """Refuse what Parquet cannot hold or stock `load_dataset` cannot read."""
        if not self.spec:
            raise HfxError("The data has no columns, and Parquet cannot hold rows without any.")
        for name in _RESERVED_COLUMNS:
            if name in self.spec:
                raise HfxError(f"load_dataset cannot read a column named {name!r}. Rename it.")
        for path, node in walk(self.spec):
            if reason := _unstorable(node):
                raise HfxError(
                    f"Parquet cannot hold column {path!r}: {reason}. Remove or cast that column."
                )


@lru_cache(16)
def _arrow_schema(schema: Schema) -> pa.Schema:
    """Equal schemas are made again and again, and `datasets` is slow with thousands of columns."""
    return pa.schema(schema.features.type)


def arrow_type_of(spec: Spec) -> pa.DataType:
    return Schema({"column": with_text_as_strings(spec)}).arrow.field(0).type


def _stored(spec: Spec) -> Spec:
    if is_list(spec):  # Most readers fail on a null in a list of fixed length.
        return {key: given for key, given in spec.items() if key != "length"}
    if kind(spec) == "Value" or is_array(spec):
        return {**spec, "dtype": _stored_dtype(spec["dtype"])}
    return spec


def _stored_dtype(dtype: str) -> str:
    if decimal := _stored_decimal(dtype):
        digits, scale = decimal
        return f"{'decimal256' if digits > 38 else dtype.partition('(')[0]}({digits}, {scale})"
    return _STORED_DTYPES.get(dtype, dtype).replace("timestamp[s,", "timestamp[ms,")


def _stored_decimal(dtype: str) -> tuple[int, int] | None:
    """Digits and scale, for Parquet's rule that the scale lies between zero and the digits."""
    if not (match := re.fullmatch(r"decimal\d+\((\d+),\s*(-?\d+)\)", dtype)):
        return None
    digits, scale = map(int, match.groups())
    return max(digits, digits - scale, scale), max(scale, 0)


def _unstorable(spec: Spec) -> str | None:
    if is_struct(spec):
        return None if spec else "it is a struct without fields"
    if kind(spec) == "Translation" and not spec["languages"]:
        return "it is a translation without languages"
    dtype = spec.get("dtype", "")
    if dtype == "fixed_size_binary[0]":
        return "its values are zero bytes wide"
    if (decimal := _stored_decimal(dtype)) and decimal[0] > MAX_DECIMAL_DIGITS:
        return f"it needs more than {MAX_DECIMAL_DIGITS} digits"
    return None


def metadata_of(spec: Spec) -> dict[str, str]:
    """The features as `datasets` keeps them in an Arrow schema."""
    return {"huggingface": json.dumps({"info": {"features": for_footer(spec)}})}


def schema_of(arrow: pa.Schema, described: Spec | None = None) -> Schema:
    """Arrow decides names, order and types; `described` adds labels, media and array shapes.

    Without a description, the one that `datasets` keeps in the schema's metadata is used.
    """
    if described is None:
        info = json.loads((arrow.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
        described = modernize(info.get("features") or {})
    return Schema(compat.canonical(spec_of(pa.struct(arrow), described)))


def spec_of(actual: pa.DataType, described: Spec | None = None, path: str = "") -> Spec:
    _refuse_unclear_axes(actual, path)
    described, actual = described or {}, plain_type(actual)
    _refuse_periods(actual, path)
    if not (is_struct(described) or is_list(described)) and _describes(described, actual):
        return described
    if pa.types.is_struct(actual):
        names = actual.names
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise HfxError(f"Two columns are named {join(path, twice)!r}. Rename one.")
        hints = described if is_struct(described) else {}
        return {
            member.name: spec_of(member.type, hints.get(member.name), join(path, member.name))
            for member in actual
        }
    if is_list_type(actual):
        hint = described["feature"] if is_list(described) else None
        item = spec_of(actual.value_type, hint, f"{path}[]")
        if pa.types.is_large_list(actual):
            return {"feature": item, "_type": "LargeList"}
        return list_of(item, actual.list_size if pa.types.is_fixed_size_list(actual) else -1)
    if leaf := compat.leaf_spec(actual):
        return leaf
    if is_view_type(actual):  # Older releases have no views.
        return value(str(actual).removesuffix("_view"))
    if isinstance(actual, pa.BaseExtensionType):
        return spec_of(actual.storage_type, None, path)
    raise HfxError(f"Column {path!r} has the type {actual}, which `datasets` has no feature for.")


def _refuse_unclear_axes(actual: pa.DataType, path: str) -> None:
    """For numpy's arrays, pyarrow states the inverse of the order that Arrow's format means."""
    axes = actual.permutation if isinstance(actual, pa.FixedShapeTensorType) else None
    if axes and [axes[axis] for axis in axes] != sorted(axes):
        raise HfxError(
            f"Column {path!r} holds tensors whose axes may be meant in two orders. Make them from "
            "numpy.ascontiguousarray(values)."
        )


def _refuse_periods(actual: pa.DataType, path: str) -> None:
    """Until pandas has registered the type, only the metadata of its field names it."""
    for member in map(actual.field, range(actual.num_fields)):
        stated = (member.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
        if getattr(plain_type(member.type), "extension_name", stated) == "pandas.period":
            where = join(path, member.name) if pa.types.is_struct(actual) else path
            raise HfxError(
                f"Column {where!r} holds pandas periods, which would become bare numbers. "
                "Convert it with .dt.to_timestamp() or .astype(str)."
            )


def _describes(leaf: Spec, actual: pa.DataType) -> bool:
    if kind(leaf) in MEDIA:  # Early releases stored a bare path, or the two fields swapped.
        return _outline(actual) in ("string", {"bytes": "binary", "path": "string"})
    if kind(leaf) == "ClassLabel":
        return bool(pa.types.is_integer(actual))
    if kind(leaf) in ("Value", "Json"):
        return bool(arrow_type_of(leaf) == actual)
    return _outline(arrow_type_of(leaf)) == _outline(actual)


def _outline(arrow_type: pa.DataType) -> object:
    """A type without its extension, the order of its fields and the width of its offsets."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _outline(arrow_type.storage_type)
    if pa.types.is_struct(arrow_type):
        return {member.name: _outline(member.type) for member in arrow_type}
    if is_list_type(arrow_type):
        return [_outline(arrow_type.value_type)]
    return str(arrow_type).removeprefix("large_")
