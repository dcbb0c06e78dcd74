"""Write a spec in the notations that `datasets` 2.21 and every later release read alike."""

import re
from typing import Any

from hfx.data.spec import Spec, is_list, is_struct, kind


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
