"""Where objects must keep exactly their own keys, and what to tell of those that do or do not.

A chat template renders every key of a message, a tool or its arguments, a null one too.
"""

from collections.abc import Container

from hfx.data import compat
from hfx.data.spec import JSON, Spec, is_list, is_plain_json, is_struct

AS_JSON = (
    "stored as Json, so that each object keeps its own keys. Old releases of datasets, such as "
    "3.6, lack that type and cannot load it."
)
ROUNDED_FLOATS = (
    "datasets may change the last digits of a float when it decodes Json. The stored text is "
    "exact, and Json(decode=False) gives it."
)
ABSENT_IS_NULL = "some objects lack keys that others have, and come back with null for those."


def holds_tools(name: str) -> bool:
    return name in ("tools", "functions")


def is_message(keys: Container[str]) -> bool:
    """Whether a list of objects with these keys is a conversation."""
    return "role" in keys


def keeping_keys(kept: Spec, new: Spec, in_chat: bool = False) -> Spec:
    """`kept`, with Json for the objects of a chat that have other keys in `new`."""
    if is_list(kept) and is_list(new):
        item = kept["feature"]
        in_chat = in_chat or (is_struct(item) and is_message(item))
        return {**kept, "feature": keeping_keys(item, new["feature"], in_chat)}
    if not (is_struct(kept) and is_struct(new) and compat.HAS_JSON_FEATURE):
        return kept
    if in_chat and kept.keys() != new.keys() and is_plain_json(kept) and is_plain_json(new):
        return JSON
    both = kept | new
    return {
        name: keeping_keys(spec, both[name], in_chat or holds_tools(name))
        for name, spec in kept.items()
    }
