"""The limits on JSON input, and the fault that ends the reading of a file."""

from json import JSONDecodeError

MAX_LINE_BYTES = 256 << 20
MAX_DEPTH = 32
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


class BrokenFileError(Exception):
    """Reading cannot go on. Without a `line`, the fault lies after the last block."""

    def __init__(self, reason: str, line: int | None = None, further: int = 0) -> None:
        self.reason, self.line, self.further = reason, line, further


def reason_of(error: JSONDecodeError) -> str:
    """Without the words that lead up to a position."""
    return error.msg.removesuffix(" at").removesuffix(" starting")
