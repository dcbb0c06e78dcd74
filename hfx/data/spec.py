"""Features as plain JSON, so that the same code serves every release of `datasets`.

A spec is what `Features.to_dict()` gives from `datasets` 4 on: a struct maps field names to
specs, and everything else has a string under "_type".
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

Spec = dict[str, Any]

MEDIA = {"Audio", "BioSequence", "BioStructure", "Image", "Mesh", "Nifti", "Pdf", "Video"}
_JSON_DTYPES = re.compile(r"null|bool|(large_)?string|float(32|64)|u?int\d+")


class TypeConflictError(Exception):
    """No one type holds the values of a field. Its message is a clause that names the field."""


def value(dtype: str) -> Spec:
    return {"dtype": dtype, "_type": "Value"}


NULL = value("null")
JSON: Spec = {"_type": "Json"}
# JSON in a string column, where `Json` cannot serve. Only inferred types and manifests tell it
# from other strings.
JSON_TEXT: Spec = {**JSON, "as": "string"}


def list_of(item: Spec, length: int = -1) -> Spec:
    return {"feature": item, **({"length": length} if length >= 0 else {}), "_type": "List"}


def kind(spec: Spec) -> str:
    name = spec.get("_type")  # A struct may have a field of that name.
    return name if isinstance(name, str) else "struct"


def is_struct(spec: Spec) -> bool:
    return kind(spec) == "struct"


def is_list(spec: Spec) -> bool:
    return kind(spec) in ("List", "LargeList")


def is_array(spec: Spec) -> bool:
    return kind(spec) in ("Array2D", "Array3D", "Array4D", "Array5D")


def has_media(spec: Spec) -> bool:
    return any(kind(node) in MEDIA for _, node in walk(spec))


def has_rules(spec: Spec) -> bool:
    """Whether it asks more of values than their Arrow type does."""
    return any(kind(node) in ("ClassLabel", "Json") or is_array(node) for _, node in walk(spec))


def is_plain_json(spec: Spec) -> bool:
    """Whether JSON can hold its values."""
    return all(
        kind(node) in ("struct", "List", "LargeList", "Json")
        or (kind(node) == "Value" and _JSON_DTYPES.fullmatch(node["dtype"]))
        for _, node in walk(spec)
    )


def width_of(spec: Spec) -> int:
    """The number of leaves, which Parquet stores as a column each."""
    return sum(not (is_struct(node) or is_list(node)) for _, node in walk(spec))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def walk(spec: Spec, path: str = "") -> Iterator[tuple[str, Spec]]:
    yield path, spec
    if is_struct(spec):
        for name, child in spec.items():
            yield from walk(child, join(path, name))
    elif is_list(spec):
        yield from walk(spec["feature"], f"{path}[]")


def transform(spec: Spec, change: Callable[[Spec], Spec]) -> Spec:
    """Apply `change` to every node, the leaves first."""
    if is_struct(spec):
        return change({name: transform(child, change) for name, child in spec.items()})
    if is_list(spec):
        return change({**spec, "feature": transform(spec["feature"], change)})
    return change(spec)


def with_text_as_strings(spec: Spec) -> Spec:
    return transform(spec, lambda node: value("string") if node == JSON_TEXT else node)


def modernize(old: Any) -> Spec:
    """Read the list notations of `datasets` 1 to 3."""
    if isinstance(old, list):
        return list_of(modernize(old[0]))
    if is_struct(old):
        return {name: modernize(child) for name, child in old.items()}
    spec = {key: given for key, given in old.items() if (key, given) != ("id", None)}
    if kind(spec) not in ("Sequence", "List", "LargeList"):
        return spec
    item = modernize(spec["feature"])
    if spec.get("length") == -1:
        del spec["length"]
    if kind(spec) != "Sequence":
        return {**spec, "feature": item}
    if is_struct(item):  # A Sequence of a struct meant a struct of lists.
        return {name: {**spec, "feature": child, "_type": "List"} for name, child in item.items()}
    return {**spec, "feature": item, "_type": "List"}


def describe(spec: Spec) -> str:
    if is_struct(spec):
        return "{" + ", ".join(f"{name}: {describe(child)}" for name, child in spec.items()) + "}"
    if is_list(spec):
        length = f", length={spec['length']}" if "length" in spec else ""
        return f"{kind(spec)}({describe(spec['feature'])}{length})"
    if kind(spec) == "Value":
        return str(spec["dtype"])
    if spec == JSON_TEXT:
        return "JSON text"
    settings = ", ".join(f"{key}={given}" for key, given in spec.items() if key != "_type")
    return f"{kind(spec)}({settings if len(settings) <= 80 else settings[:77] + '...'})"


def for_card(spec: Spec) -> list[dict[str, Any]]:
    """The `features` list of a card. In each entry, the first key after `name` is the type."""
    return [{"name": name, **_card_entry(child)} for name, child in spec.items()]


def for_footer(spec: Spec) -> Any:
    """The JSON form, without the type name `List`, which old releases do not know."""
    if is_struct(spec):
        fields = {name: for_footer(child) for name, child in spec.items()}
        if isinstance(fields.get("_type"), list):  # It would be taken for a type name.
            fields["_type"] = spec["_type"]
        return fields
    if not is_list(spec):
        return spec
    item = for_footer(spec["feature"])
    if kind(spec) == "LargeList":
        return {**spec, "feature": item}
    return [item] if is_struct(spec["feature"]) else {**spec, "feature": item, "_type": "Sequence"}


def _card_entry(spec: Spec) -> dict[str, Any]:
    if is_struct(spec):
        return {"struct": for_card(spec)}
    settings = {key: given for key, given in spec.items() if key not in ("_type", "feature")}
    if is_list(spec):
        item = spec["feature"]
        name = "large_list" if kind(spec) == "LargeList" else "list"
        if is_struct(item):
            return {name: for_card(item), **settings}
        entry = _card_entry(item)
        short = entry["dtype"] if kind(item) == "Value" and len(entry) == 1 else entry
        return {"sequence" if name == "list" else name: short, **settings}
    if kind(spec) == "Value":
        return {"dtype": settings.pop("dtype"), **settings}
    if kind(spec) == "ClassLabel":
        settings["names"] = {str(index): label for index, label in enumerate(spec["names"])}
    name = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", kind(spec)).lower()
    return {"dtype": {name: settings} if settings else name}
