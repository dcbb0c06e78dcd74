"""Parse a block of lines, with the fast parser wherever it can be trusted."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import pyarrow as pa

from hfx.data.schema import Schema
from hfx.data.spec import Spec
from hfx.sources.columns import kept
from hfx.sources.json import exact, fast
from hfx.sources.json.build import MisfitError, build_table
from hfx.sources.json.exact import BadLine
from hfx.sources.json.types import JsonTypes
from hfx.sources.lines import after_last

# Where the fast parser gives up on a block, it still gets most pieces of this size.
_PIECE_BYTES = 256 << 10
# Absent keys take no room in a line, but they do in a table.
_MOST_CELLS, _NARROW = 16 << 20, 64
_LINE_END = re.compile(rb"\n")


@dataclass
class Parsed:
    """What one block held."""

    types: JsonTypes | None
    tables: list[pa.Table] = field(default_factory=list)
    lines: int = 0
    # Where a table of all lines would be too large: the share that was parsed, and the rest.
    share: float = 1
    rest: memoryview | None = None
    bad: list[BadLine] = field(default_factory=list)
    changes: dict[str, int] = field(default_factory=dict)
    # What each table was built by, where types are inferred.
    recipes: list[Spec] = field(default_factory=list)

    def add(self, table: pa.Table) -> None:
        self.tables.append(table)
        if self.types:
            self.recipes.append(self.types.recipe)


def parse_block(
    data: memoryview,
    types: JsonTypes | None,
    given: Schema | None,
    stop_at_bad: bool = False,
    columns: Sequence[str] | None = None,
) -> Parsed:
    """Parse with the `given` schema, or else with `types`, widened until all records fit.

    Where only some `columns` are wanted, the schema need not have a place for the others.
    """
    while True:
        schema = types.schema if types else given
        assert schema
        head = _first_lines(data, schema)
        result = Parsed(types, share=len(head) / len(data), rest=data[len(head) :] or None)
        if (table := fast.parse(head, schema, types)) is not None:
            return replace(result, tables=[table], lines=len(table))
        for piece in _pieces(head):
            if not _parse_piece(piece, result, given, columns):
                break
            if result.bad and stop_at_bad:
                return result
        else:
            final = result.types
            if not final or all(recipe == final.recipe for recipe in result.recipes):
                return result
        types = result.types


def _most_lines(schema: Schema) -> float:
    return max(1, _MOST_CELLS // schema.width) if schema.width > _NARROW else math.inf


def _first_lines(data: memoryview, schema: Schema) -> memoryview:
    if (most := _most_lines(schema)) >= len(data):
        return data
    last = next(islice(_LINE_END.finditer(data), int(most) - 1, None), None)
    return data[: last.end()] if last else data


def _pieces(data: memoryview) -> Iterator[Sequence[exact.Line]]:
    """Runs of lines. One that is longer than a run comes alone, and is not copied."""
    start = 0
    while start < len(data):
        if size := after_last(data[start : start + _PIECE_BYTES]):
            yield bytes(data[start : start + size - 1]).split(b"\n")
        else:
            end = _LINE_END.search(data, start)
            size = (end.start() if end else len(data)) - start + 1
            yield [data[start : start + size - 1]]
        start += size


def _parse_piece(
    lines: Sequence[exact.Line], result: Parsed, given: Schema | None, columns: Sequence[str] | None
) -> bool:
    """False if it has shown so many keys that the block must be cut shorter."""
    first, result.lines = result.lines, result.lines + len(lines)
    types = result.types
    schema = types.schema if types else given
    assert schema
    if not (tidy := lines[0] if isinstance(lines[0], memoryview) else _without_blanks(lines)):
        return True
    if (table := fast.parse(memoryview(tidy), schema, types)) is not None:
        result.add(table)
        return True
    records = exact.parse(lines)
    if types:
        result.types = types = types.merge(JsonTypes.of(records.values))
        if result.lines > _most_lines(types.schema):
            return False
        table = build_table(records.values, types.recipe, types.schema)
    else:
        if columns:
            records.values = [kept(record, columns) for record in records.values]
        table = _fitting(records, lines, schema)
    if records.values:
        result.add(table)
    result.bad += [bad._replace(line=first + bad.line) for bad in sorted(records.bad)]
    for change, index in records.changes.items():
        result.changes.setdefault(change, first + index)
    return True


def _without_blanks(lines: Sequence[exact.Line]) -> bytes:
    return b"\n".join(filter(None, (bytes(line).strip(b" \t\r") for line in lines)))


def _fitting(records: exact.Records, lines: Sequence[exact.Line], schema: Schema) -> pa.Table:
    """The records that fit the schema. The others join the bad lines."""

    def build(start: int, stop: int) -> list[pa.Table]:
        try:
            return [build_table(records.values[start:stop], schema.spec, schema)]
        except (MisfitError, pa.ArrowException) as error:
            if stop - start > 1:
                return build(start, middle := (start + stop) // 2) + build(middle, stop)
            records.bad.append(
                BadLine(index := records.lines[start], str(error), bytes(lines[index]))
            )
            return []

    return pa.concat_tables(build(0, len(records.values)) or [schema.arrow.empty_table()])
