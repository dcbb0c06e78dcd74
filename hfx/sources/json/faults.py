"""The limit on the depth of JSON, and the words for its faults."""

from json import JSONDecodeError

MAX_DEPTH = 32
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def reason_of(error: JSONDecodeError) -> str:
    """Without the words that lead up to a position."""
    return error.msg.removesuffix(" at").removesuffix(" starting")
