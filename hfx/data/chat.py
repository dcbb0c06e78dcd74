"""Where objects must keep exactly their own keys, and what to tell of those that do or do not.

A chat template renders every key of a message, a tool or its arguments, a null one too.
"""

from collections.abc import Container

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
