"""What wider features mean for rows that were stored, or saved, with narrower ones.

Stock `load_dataset` casts each shard to the card's features, so most widenings rewrite nothing.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hfx.data.spec import NULL, Spec, describe, is_list, is_struct, join, kind

# The types of which a wider one may lack some values.
_FULL_RANGE = re.compile(r"u?int64|timestamp.*|duration.*")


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
    """Features, and wider ones."""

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
        """Whether every row keeps its keys, and every value its meaning."""
        return all(
            step.narrow == NULL or (step.narrow and kind(step.narrow) == kind(step.wide) == "Value")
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
