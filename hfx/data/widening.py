"""The one rule by which two features widen to those that hold both, and its effect on stored rows.

Nearly every result holds all values of both. Where it cannot (64-bit integers as floats, signed
integers as uint64, far dates in a finer unit), `cast_table` refuses the values that it lacks.
Stock `load_dataset` casts each shard to the card's features, so most widenings rewrite nothing.

A chat template renders every key of a message, a tool or its arguments, a null one too. So in a
chat, objects whose keys differ widen to Json, where other objects get the keys of both.
"""

import re
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.cast import cast_table
from hfx.data.reshape import TEXT_TYPES
from hfx.data.schema import MAX_DECIMAL_DIGITS, Schema, spec_of
from hfx.data.spec import (
    JSON,
    JSON_TEXT,
    NULL,
    Spec,
    TypeConflictError,
    describe,
    is_array,
    is_list,
    is_plain_json,
    is_struct,
    join,
    kind,
    list_of,
    value,
    walk,
    with_text_as_strings,
)

_UNITS = ("s", "ms", "us", "ns")
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
# The types of which a wider one may lack some values.
_FULL_RANGE = re.compile(r"u?int64|timestamp.*|duration.*")


def holds_tools(name: str) -> bool:
    return name in ("tools", "functions")


def is_message(keys: Container[str]) -> bool:
    """Whether a list of objects with these keys is a chat."""
    return "role" in keys


def widen(earlier: Spec, later: Spec, path: str = "", in_chat: bool = False) -> Spec:
    """The type that holds both, with new fields last. Raises TypeConflictError if there is none."""
    if earlier == later or later == NULL:
        return earlier
    if earlier == NULL:
        return later
    if is_struct(earlier) and is_struct(later):
        return _struct(earlier, later, path, in_chat)
    if is_list(earlier) and is_list(later):
        items = earlier["feature"], later["feature"]
        in_chat = in_chat or any(is_struct(item) and is_message(item) for item in items)
        return _list(earlier, later, widen(*items, f"{path}[]", in_chat))
    if JSON in (earlier, later):
        other = later if earlier == JSON else earlier
        # Not strings, which may or may not be JSON text already.
        if _fits_json(other) and not describe(other).endswith("string"):
            return JSON
    elif kind(earlier) == kind(later) and (wider := _leaf(earlier, later)):
        return wider
    raise _conflict(path, earlier, later)


def widen_stored(
    stored: Spec, new: Spec, stored_text: Collection[str] = (), new_text: Collection[str] = ()
) -> Spec:
    """The features of stored rows once `new` ones join them: their own, if those will do.

    The last two name the fields of JSON text. It joins only JSON text, since nothing would tell
    its strings from plain ones. A stored Json takes any plain value, strings too.
    """
    stored_nodes = dict(walk(stored))

    def marked(spec: Spec, text: Container[str], path: str = "") -> Spec:
        if path and path in text and spec != NULL:
            return JSON_TEXT
        if is_struct(spec):
            spec = {name: marked(child, text, join(path, name)) for name, child in spec.items()}
        elif is_list(spec):
            spec = {**spec, "feature": marked(spec["feature"], text, f"{path}[]")}
        return JSON if stored_nodes.get(path) == JSON and _fits_json(spec) else spec

    old, arriving = marked(stored, stored_text), marked(new, new_text)
    return with_text_as_strings(widen(old, arriving)) if misfit(arriving, old) else stored


def json_fields_in(stored: Spec, stored_text: Collection[str]) -> dict[str, Spec]:
    """The fields of stored rows that take any JSON value, each as JSON or JSON_TEXT."""
    as_json = {path: JSON for path, node in walk(stored) if node == JSON}
    return as_json | dict.fromkeys(stored_text, JSON_TEXT)


def misfit(new: Spec, kept: Spec, path: str = "") -> str | None:
    """Why rows of type `new` cannot be stored as `kept` with no widening, if they cannot."""
    new, wanted = _with_small_offsets(new), _with_small_offsets(kept)
    if new in (NULL, wanted):
        return None
    if is_list(new) and is_list(wanted) and new.get("length") == wanted.get("length"):
        return misfit(new["feature"], kept["feature"], f"{path}[]")
    if not (is_struct(new) and is_struct(kept)):
        return str(_conflict(path, kept, new))
    for name in new | kept:
        where = join(path, name)
        if name not in new or name not in kept:
            return f"column {where!r} is {'new' if name in new else 'missing'}"
        if reason := misfit(new[name], kept[name], where):
            return reason
    return None


def varied_fields(narrow: Spec, wide: Spec) -> frozenset[str]:
    """The objects that gain keys, and the fields that become Json."""
    own = dict(walk(narrow)) if narrow != wide else {}
    return frozenset(
        path
        for path, node in (walk(wide) if own else ())
        if path and own.get(path, NULL) != NULL
        if (node == JSON or is_struct(node)) and own[path].keys() != node.keys()
    )


def _conflict(path: str, earlier: Spec, later: Spec) -> TypeConflictError:
    return TypeConflictError(f"column {path!r} is {describe(later)}, not {describe(earlier)}")


def _fits_json(spec: Spec) -> bool:
    return is_plain_json(spec) and all(node != JSON_TEXT for _, node in walk(spec))


def _with_small_offsets(spec: Spec) -> Spec:
    """pandas and Polars make "large" types, which hold the same values as the others."""
    if kind(spec) == "Value":
        return {**spec, "dtype": spec["dtype"].removeprefix("large_")}
    return {**spec, "_type": "List"} if is_list(spec) else spec


def _struct(one: Spec, other: Spec, path: str, in_chat: bool) -> Spec:
    can_be_json = in_chat and compat.HAS_JSON_FEATURE and _fits_json(one) and _fits_json(other)
    if can_be_json and one.keys() != other.keys():
        return JSON
    try:
        return {
            name: widen(
                one.get(name, NULL),
                other.get(name, NULL),
                join(path, name),
                in_chat or holds_tools(name),
            )
            for name in one | other
        }
    except TypeConflictError:
        if can_be_json:
            return JSON
        raise


def _list(one: Spec, other: Spec, item: Spec) -> Spec:
    if "LargeList" in (kind(one), kind(other)):
        return {"feature": item, "_type": "LargeList"}
    return list_of(item, one.get("length", -1) if one.get("length") == other.get("length") else -1)


def _leaf(one: Spec, other: Spec) -> Spec | None:
    if not (kind(one) == "Value" or is_array(one)):
        return None
    pair = Schema({"one": value(one["dtype"]), "other": value(other["dtype"])}).arrow.types
    if (wider := _scalar(*pair)) is None:
        return None
    spec = {**one, "dtype": spec_of(wider)["dtype"]}
    if not is_array(one) or one["shape"] == other["shape"]:
        return spec
    rest = one["shape"][1:]  # Only the first dimension may vary.
    return {**spec, "shape": [None, *rest]} if rest == other["shape"][1:] else None


def _scalar(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    pair, types = (one, other), pa.types
    if one == other:
        return one
    if all(map(types.is_integer, pair)):
        return _integer(one, other)
    if all(map(types.is_floating, pair)) or all(map(types.is_date, pair)):
        return max(pair, key=lambda each: each.bit_width)
    if all(types.is_integer(each) or types.is_floating(each) for each in pair):
        return pa.float64()
    if all(types.is_integer(each) or types.is_decimal(each) for each in pair):
        return _decimal(one, other)
    if all(each in TEXT_TYPES for each in pair):
        return pa.large_string() if pa.large_string() in pair else pa.string()
    if all(each in _BINARY or types.is_fixed_size_binary(each) for each in pair):
        return pa.large_binary() if pa.large_binary() in pair else pa.binary()
    if any(
        all(map(is_timed, pair))
        for is_timed in (types.is_timestamp, types.is_time, types.is_duration)
    ) and getattr(one, "tz", None) == getattr(other, "tz", None):
        return max(pair, key=lambda each: _UNITS.index(each.unit))
    return None


def _integer(*pair: pa.DataType) -> pa.DataType:
    signed = [each.bit_width for each in pair if pa.types.is_signed_integer(each)]
    unsigned = [each.bit_width for each in pair if pa.types.is_unsigned_integer(each)]
    if not signed or 64 in unsigned:
        return pa.type_for_alias(f"uint{max(unsigned)}")
    return pa.type_for_alias(f"int{max(*signed, *(2 * bits for bits in unsigned))}")


def _decimal(*pair: pa.DataType) -> pa.DataType | None:
    """As many digits before and after the point as either has."""
    shapes = [
        (each.precision - each.scale, each.scale)
        if pa.types.is_decimal(each)
        else (len(str(2**each.bit_width)), 0)
        for each in pair
    ]
    before, after = map(max, zip(*shapes, strict=True))
    if before + after > MAX_DECIMAL_DIGITS:
        return None
    is_long = before + after > 38 or any(map(pa.types.is_decimal256, pair))
    return (pa.decimal256 if is_long else pa.decimal128)(before + after, after)


class Step(NamedTuple):
    """One field whose type differs. A new field has no narrow type."""

    column: str
    path: str
    narrow: Spec | None
    wide: Spec

    def __str__(self) -> str:
        was = f"was {describe(self.narrow)}, " if self.narrow else "new, "
        return f"{self.path!r} ({was}now {describe(self.wide)})"


@dataclass(frozen=True)
class Widening:
    """Features and wider ones, and what the change means for rows that have the narrow ones."""

    narrow: Spec
    wide: Spec

    @cached_property
    def steps(self) -> list[Step]:
        return [
            step
            for name, spec in self.wide.items()
            for step in _steps(name, name, self.narrow.get(name), spec)
        ]

    @property
    def keeps_shapes(self) -> bool:
        """Whether every row keeps its columns and every value its meaning, as splits must.

        An object may gain keys, which are null. A chat may become Json, which keeps its keys.
        """
        return self.narrow.keys() == self.wide.keys() and all(
            step.narrow in (None, NULL)
            or (step.narrow and kind(step.narrow) == kind(step.wide) == "Value")
            or (step.narrow and is_struct(step.narrow) and step.wide == JSON)
            for step in self.steps
        )

    @property
    def needs_rewrite(self) -> bool:
        """Whether stock would misread a narrow shard."""
        return any(
            step.narrow not in (None, NULL)
            and not (_is_plain(step.narrow) and _is_plain(step.wide))
            for step in self.steps
        )

    @property
    def doubtful_columns(self) -> list[str]:
        """Those whose values must be looked at: 2**60 is an int64, and no float64."""
        doubtful = (
            step.column
            for step in self.steps
            if step.narrow and step.narrow != NULL and kind(step.narrow) == "Value"
            if _FULL_RANGE.fullmatch(step.narrow["dtype"]) or step.wide.get("dtype") == "uint64"
        )
        return list(dict.fromkeys(doubtful))

    def require_exact(self, table: pa.Table) -> None:
        """Raises HfxError unless hfx and stock both give these columns the wider type exactly."""
        schema = Schema({name: self.wide[name] for name in table.column_names})
        cast_table(table, schema)
        try:
            compat.cast_as_stock_does(table, schema.features)
        except (ValueError, TypeError, pa.ArrowException) as error:
            raise HfxError(str(error)) from error


def _steps(column: str, path: str, narrow: Spec | None, wide: Spec) -> Iterator[Step]:
    if narrow is not None and is_struct(narrow) and is_struct(wide):
        for name, spec in wide.items():
            yield from _steps(column, join(path, name), narrow.get(name), spec)
    elif narrow and is_list(narrow) and is_list(wide):
        yield from _steps(column, f"{path}[]", narrow["feature"], wide["feature"])
    elif narrow != wide:
        yield Step(column, path, narrow, wide)


def _is_plain(spec: Spec | None) -> bool:
    """A date64 is stored as a number, which a cast from another type would not give."""
    return bool(spec and kind(spec) == "Value" and spec["dtype"] != "date64")
