"""The columns of a source: those that its files have together, and those that are kept.

Parts are told which ones, so that they can leave the others unread.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data.chat import Varied, Widener
from hfx.data.infer import InferredTypes
from hfx.data.schema import Schema
from hfx.data.spec import ConflictError, Spec
from hfx.sources.base import Batch, Part, ReadContext, Source, Split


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


Columns = tuple[str, ...]


def column_names(given: str | Iterable[str] | None) -> Columns | None:
    """What the user passed as `columns=`."""
    if given is None:
        return None
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not names or not all(isinstance(name, str) for name in names):
        raise HfxError(f"columns={given!r} is not a list of one or more names.")
    return tuple(dict.fromkeys(names))


def require_columns(wanted: Sequence[str], there: Iterable[str]) -> None:
    known = dict.fromkeys(there)
    if missing := [repr(name) for name in wanted if name not in known]:
        others = f" It has {listed(map(repr, known), 20)}." if known else ""
        raise HfxError(f"The source has no column {listed(missing)}.{others}")


def kept(spec: Spec, columns: Sequence[str] | None) -> Spec:
    return spec if columns is None else {name: spec[name] for name in columns if name in spec}


def with_columns(source: Source, columns: Columns | None) -> Source:
    """A split may lack a column, as a test set lacks its labels, but some split must have it."""
    if columns is None or not source.splits:
        return source
    there: dict[str, None] = {}
    for names in _columns_seen(source.splits, columns):
        there |= dict.fromkeys(names)
        if there.keys() >= set(columns):
            break
    require_columns(columns, there)
    return replace(source, splits=[_with_columns(split, columns) for split in source.splits])


def _columns_seen(splits: Sequence[Split], columns: Columns) -> Iterator[Iterable[str]]:
    """Where only the rows tell the columns, any row may bring a column."""
    for split in splits:
        yield split.schema.spec if split.schema else split.types.spec if split.types else ()
    for split in (each for each in splits if each.types and not each.types.spec):
        context = ReadContext(Schema({}), split.types, skip_bad_lines=True, columns=columns)
        for part in split.parts:
            batches = part.batches(replace(context, batch_bytes=1 << 20))
            yield from (batch.types.spec for batch in batches if batch.types)


def _with_columns(split: Split, columns: Columns) -> Split:
    return replace(
        split,
        parts=[_KeptPart(part, columns) for part in split.parts],
        schema=split.schema and Schema(kept(split.schema.spec, columns)),
        types=split.types and _KeptTypes(split.types, columns),
    )


@dataclass(frozen=True)
class _KeptTypes(InferredTypes):
    """Inferred types, of which only some columns count."""

    whole: InferredTypes
    columns: Columns

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        return Schema(kept(self.whole.schema.spec, self.columns))

    @property
    def spec(self) -> Spec:
        return kept(self.whole.spec, self.columns)

    def merge(self, other: "_KeptTypes") -> "_KeptTypes":
        return replace(self, whole=self.whole.merge(other.whole))

    def ordered_after(self, guess: "_KeptTypes") -> "_KeptTypes":
        return replace(self, whole=self.whole.ordered_after(guess.whole))

    def warnings(self) -> Iterator[tuple[str, str]]:
        return filter(self._is_kept, self.whole.warnings())

    def notes(self) -> Iterator[tuple[str, str]]:
        return filter(self._is_kept, self.whole.notes())

    def text_fields(self) -> list[str]:
        return [path for path in self.whole.text_fields() if self._is_kept((path, ""))]

    def _is_kept(self, remark: tuple[str, str]) -> bool:
        return f"{remark[0]}.".startswith(tuple(name + to for name in self.columns for to in ".["))

    def to_json(self) -> Any:
        return self.whole.to_json()

    def from_json(self, content: Any) -> "_KeptTypes":
        return replace(self, whole=self.whole.from_json(content))


class _KeptPart(Part):
    """Some columns of another part."""

    def __init__(self, whole: Part, columns: Columns) -> None:
        self._whole, self._columns = whole, columns
        self.weight, self.rows, self.name = whole.weight, whole.rows, whole.name
        self.files, self.is_stream = whole.files, whole.is_stream
        self.identity = whole.identity and f"{whole.identity} {columns}"
        self.schema = whole.schema and Schema(kept(whole.schema.spec, columns))

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        types = context.types.whole if isinstance(context.types, _KeptTypes) else None
        for batch in self._whole.batches(replace(context, types=types, columns=self._columns)):
            there = batch.table.column_names
            table = batch.table.select([name for name in self._columns if name in there])
            seen = batch.types and _KeptTypes(batch.types, self._columns)
            yield batch._replace(table=table, types=seen)

    def slice(self, start: int, stop: int) -> Part:
        return _KeptPart(self._whole.slice(start, stop), self._columns)

    def for_sampling(self) -> Part:
        return _KeptPart(self._whole.for_sampling(), self._columns)

    def close(self) -> None:
        self._whole.close()
