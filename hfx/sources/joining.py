"""The features that hold the rows of several files, each of which has features of its own."""

from collections.abc import Iterable

from hfx.common.errors import HfxError
from hfx.data.chat import Varied, Widener
from hfx.data.schema import Schema
from hfx.data.spec import ConflictError, Spec


def widest(
    specs: Iterable[tuple[object, Spec]], cure: str = "Make them one type, or leave that file out"
) -> tuple[Schema, Varied]:
    """Each comes with the file that has it."""
    widener, wide = Widener(), Spec()
    for file, spec in specs:
        try:
            wide = widener.widen(wide, spec)
        except ConflictError as conflict:
            raise HfxError(f"In {file}, {conflict} as in the files before it. {cure}.") from None
    return Schema(wide), widener.varied
