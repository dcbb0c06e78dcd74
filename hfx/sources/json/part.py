"""One JSON file as a part."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import pyarrow as pa

from hfx.common.errors import BadLineError, HfxError
from hfx.data.schema import Schema
from hfx.sources.base import Batch, Part, ReadContext
from hfx.sources.json import exact, fast
from hfx.sources.json.blocks import TEXT_COLUMN, Block, blocks
from hfx.sources.json.build import MisfitError, build_table, without_columns
from hfx.sources.json.exact import BadLine
from hfx.sources.json.types import JsonTypes
from hfx.sources.lines import BrokenFileError
from hfx.sources.media import MediaFiles
from hfx.stores.base import File

# Where the fast parser gives up on a block, it still gets most pieces of this size.
_PIECE_BYTES = 256 << 10


@dataclass
class Parsed:
    """What one block held."""

    types: JsonTypes | None
    tables: list[pa.Table] = field(default_factory=list)
    lines: int = 0
    bad: list[BadLine] = field(default_factory=list)
    changes: dict[str, int] = field(default_factory=dict)


class JsonPart(Part):
    """Parses blocks of lines on idle cores, while it inflates the next."""

    def __init__(self, file: File, name: str, schema: Schema | None, field: str | None) -> None:
        self._file, self._field, self.schema = file, field, schema
        self.name, self.files, self.weight = name, [file], file.info.size
        version = None if self.schema and self.schema.has_media else file.identity
        self.identity = version and f"{version} {self._field!r}"

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        media = MediaFiles.beside(self._file)
        return media.embedded(self._batches(context), self.schema or Schema({}), context)

    def _batches(self, context: ReadContext) -> Iterator[Batch]:
        types, line = cast("JsonTypes | None", context.types), 1

        def parsed(block: Block | BrokenFileError) -> tuple[Block, Parsed] | BrokenFileError:
            if isinstance(block, BrokenFileError):
                return block
            result = parse_block(block.data, types, self.schema, not context.skip_bad_lines)
            return block._replace(data=memoryview(b"")), result

        for each in context.pool.map(parsed, self._blocks(context.batch_bytes)):
            if isinstance(each, BrokenFileError):
                where = each.line or line + each.further
                is_whole = where == 1 and "limit" in each.reason and self._field is None
                cure = " If it holds the records under a key, pass field= (--field)." * is_whole
                raise HfxError(f"{self._file}, line {where}: {each.reason}.{cure}")
            block, result = each
            lines = block.lines or range(line, line + result.lines)
            line += result.lines
            types = types and types.merge(result.types)
            rejects = [self._rejected(bad, lines[bad.line], context) for bad in result.bad]
            warnings = [
                (change, f"{self._file}, line {lines[index]}: {change}. There may be more.")
                for change, index in result.changes.items()
            ]
            yield Batch(_joined(result.tables), block.weight, types, rejects, warnings)

    def _blocks(self, size: int) -> Iterator[Block | BrokenFileError]:
        """A fault comes in its turn, when the lines before it have been counted."""
        columns = list(self.schema.spec) if self.schema else []
        text_column = columns[0] if len(columns) == 1 else TEXT_COLUMN
        try:
            yield from blocks(self._file, size, self._field, text_column)
        except BrokenFileError as error:
            yield error

    def _rejected(self, bad: BadLine, line: int, context: ReadContext) -> bytes:
        if not context.skip_bad_lines:
            raise BadLineError(
                f"{self._file}, line {line}: {bad.reason}. Fix the line, or set bad lines aside "
                "with --on-error skip (on_error='skip')."
            )
        text = bad.text.removesuffix(b"\r").decode(errors="surrogateescape")
        record = {"file": self.name, "line": line, "error": bad.reason, "text": text}
        return json.dumps(record).encode() + b"\n"


def _joined(tables: list[pa.Table]) -> pa.Table:
    if tables and tables[0].num_columns:
        return pa.concat_tables(tables)
    return without_columns(sum(map(len, tables)))  # Joining those would lose their rows.


def parse_block(
    data: memoryview, types: JsonTypes | None, given: Schema | None, stop_at_bad: bool = False
) -> Parsed:
    """Parse with the `given` schema, or else with `types`, widened until all records fit."""
    while True:
        schema = types.schema if types else given
        assert schema
        if (table := fast.parse(data, schema, types)) is not None:
            return Parsed(types, [table], table.num_rows)
        result = Parsed(types)
        for piece in _pieces(bytes(data)):
            _parse_piece(piece, result, given)
            if result.bad and stop_at_bad:
                return result
        if not (types and result.types) or result.types.recipe == types.recipe:
            return result
        types = result.types


def _pieces(data: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(data):
        stop = data.find(b"\n", start + _PIECE_BYTES) + 1 or len(data)
        yield data[start:stop]
        start = stop


def _parse_piece(piece: bytes, result: Parsed, given: Schema | None) -> None:
    lines = piece.removesuffix(b"\n").split(b"\n")
    first, result.lines = result.lines, result.lines + len(lines)
    types = result.types
    schema = types.schema if types else given
    assert schema
    tidy = b"\n".join(filter(None, (line.strip(b" \t\r") for line in lines)))
    if not tidy:
        return
    if (table := fast.parse(memoryview(tidy), schema, types)) is not None:
        result.tables.append(table)
        return
    records = exact.parse(lines)
    if types:
        result.types = types = types.merge(JsonTypes.of(records.values))
        table = build_table(records.values, types.recipe, types.schema)
    else:
        table = _fitting(records, lines, schema)
    if records.values:
        result.tables.append(table)
    result.bad += [bad._replace(line=first + bad.line) for bad in sorted(records.bad)]
    for change, index in records.changes.items():
        result.changes.setdefault(change, first + index)


def _fitting(records: exact.Records, lines: list[bytes], schema: Schema) -> pa.Table:
    """The records that fit the schema. The others join the bad lines."""

    def build(start: int, stop: int) -> list[pa.Table]:
        try:
            return [build_table(records.values[start:stop], schema.spec, schema)]
        except (MisfitError, pa.ArrowException) as error:
            if stop - start > 1:
                return build(start, middle := (start + stop) // 2) + build(middle, stop)
            records.bad.append(BadLine(index := records.lines[start], str(error), lines[index]))
            return []

    return pa.concat_tables(build(0, len(records.values)) or [schema.arrow.empty_table()])
