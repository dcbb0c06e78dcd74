"""Find the features of Arrow data, keeping what a description beside it adds."""

import json

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.arrow.reshape import is_list_type
from hfx.data.arrow.sizes import is_view_type
from hfx.data.schema import Schema
from hfx.data.spec import MEDIA, Spec, is_list, is_struct, join, kind, list_of, modernize, value


def schema_of(arrow: pa.Schema, described: Spec | None = None) -> Schema:
    """Arrow decides names, order and types; `described` adds labels, media and array shapes.

    Without a description, the one that `datasets` keeps in the schema's metadata is used.
    """
    if described is None:
        info = json.loads((arrow.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
        described = modernize(info.get("features") or {})
    return Schema(compat.canonical(spec_of(pa.struct(arrow), described)))


def spec_of(actual: pa.DataType, described: Spec | None = None, path: str = "") -> Spec:
    described = described or {}
    if not (is_struct(described) or is_list(described)) and _describes(described, actual):
        return described
    if pa.types.is_dictionary(actual):
        return spec_of(actual.value_type, described, path)
    if pa.types.is_struct(actual):
        names = [member.name for member in actual]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise HfxError(f"Two columns are named {join(path, twice)!r}. Rename one.")
        for member in filter(_is_period, actual):
            raise HfxError(
                f"Column {join(path, member.name)!r} holds pandas periods, which would become "
                "bare numbers. Convert it with .dt.to_timestamp() or .astype(str)."
            )
        hints = described if is_struct(described) else {}
        return {
            member.name: spec_of(member.type, hints.get(member.name), join(path, member.name))
            for member in actual
        }
    if pa.types.is_map(actual):  # `datasets` has no maps.
        return list_of(spec_of(pa.struct([actual.key_field, actual.item_field]), None, path))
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


def _is_period(member: pa.Field) -> bool:
    """Until pandas has registered the type, only the field's metadata names it."""
    stated = (member.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    return str(getattr(member.type, "extension_name", stated)) == "pandas.period"


def _describes(leaf: Spec, actual: pa.DataType) -> bool:
    if kind(leaf) in MEDIA:  # Early releases stored a bare path, or the two fields swapped.
        return _outline(actual) in ("string", {"bytes": "binary", "path": "string"})
    if kind(leaf) == "ClassLabel":
        return bool(pa.types.is_integer(actual))
    if kind(leaf) == "Value":
        return bool(Schema({"leaf": leaf}).arrow.field(0).type == actual)
    return _outline(Schema({"leaf": leaf}).arrow.field(0).type) == _outline(actual)


def _outline(arrow_type: pa.DataType) -> object:
    """A type without its extension, the order of its fields and the width of its offsets."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _outline(arrow_type.storage_type)
    if pa.types.is_struct(arrow_type):
        return {member.name: _outline(member.type) for member in arrow_type}
    if is_list_type(arrow_type):
        return [_outline(arrow_type.value_type)]
    return str(arrow_type).removeprefix("large_")
