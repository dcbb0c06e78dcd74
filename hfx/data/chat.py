"""Where objects must keep exactly their own keys, and what to tell of those that do or do not.

A chat template renders every key of a message, a tool or its arguments, a null one too.
"""

from collections.abc import Container, Iterator

from hfx.data import compat
from hfx.data.spec import (
    JSON,
    NULL,
    ConflictError,
    Spec,
    is_list,
    is_plain_json,
    is_struct,
    join,
    walk,
)
from hfx.data.widening import widen

AS_JSON = (
    "stored as Json, so that each object keeps its own keys. Old releases of datasets, such as "
    "3.6, lack that type and cannot load it."
)
ROUNDED_FLOATS = (
    "datasets may change the last digits of a float when it decodes Json. The stored text is "
    "exact, and Json(decode=False) gives it."
)
ABSENT_IS_NULL = "some objects lack keys that others have, and come back with null for those."
_WITH_NULLS = (
    "holds objects of a chat whose keys vary, and they come back with null for those that they "
    "lack. Json would keep them, but it needs a recent release of datasets and plain values."
)

# The paths of the objects whose keys vary, each with whether it is in a chat.
Varied = frozenset[tuple[str, bool]]


def holds_tools(name: str) -> bool:
    return name in ("tools", "functions")


def is_message(keys: Container[str]) -> bool:
    """Whether a list of objects with these keys is a conversation."""
    return "role" in keys


def holds_chat(spec: Spec) -> bool:
    structs = (node for _, node in walk(spec) if is_struct(node))
    return any(is_message(node) or any(map(holds_tools, node)) for node in structs)


class Widener:
    """Widens types as `widen` does, but keeps the objects of chats as Json if their keys vary."""

    def __init__(self) -> None:
        self.varied = Varied()

    def widen(self, one: Spec, other: Spec, path: str = "", in_chat: bool = False) -> Spec:
        if one == other:
            return one
        if is_list(one) and is_list(other):
            items = one["feature"], other["feature"]
            in_chat = in_chat or any(is_struct(each) and is_message(each) for each in items)
            item = {"feature": self.widen(*items, f"{path}[]", in_chat)}
            return widen(one | item, other | item, path)
        if not (is_struct(one) and is_struct(other)):
            return widen(one, other, path)
        can_be_json = in_chat and compat.HAS_JSON_FEATURE and all(map(is_plain_json, (one, other)))
        if path and one.keys() != other.keys():
            if can_be_json:
                return self.as_json(path)
            self.varied |= {(path, in_chat)}
        try:
            return {
                name: self.widen(
                    one.get(name, NULL),
                    other.get(name, NULL),
                    join(path, name),
                    in_chat or holds_tools(name),
                )
                for name in one | other
            }
        except ConflictError:
            if can_be_json:
                return self.as_json(path)
            raise

    def as_json(self, path: str) -> Spec:
        self.varied |= {(path, True)}
        return JSON


def notes(spec: Spec, varied: Varied) -> Iterator[tuple[str, str]]:
    for path, node in walk(spec) if varied else ():
        if node != JSON and (path, False) in varied:
            yield path, ABSENT_IS_NULL
        elif node == JSON and (path, True) in varied:
            yield from ((path, AS_JSON), (path, ROUNDED_FLOATS))


def warnings(spec: Spec, varied: Varied) -> Iterator[tuple[str, str]]:
    for path, node in walk(spec) if varied else ():
        if node != JSON and (path, True) in varied:
            yield path, _WITH_NULLS
