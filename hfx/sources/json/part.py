"""One JSON file as a part."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from hfx.errors import HfxError
from hfx.features.schema import Schema
from hfx.features.shape import Shape
from hfx.sources.base import Part, Reading
from hfx.sources.json import exact, fast
from hfx.sources.json.blocks import Block, blocks
from hfx.sources.json.build import MisfitError, build_table
from hfx.sources.json.exact import BadLine
from hfx.sources.json.faults import BrokenFileError
from hfx.sources.media import MediaFiles
from hfx.targets.base import File

# Where the fast parser gives up on a block, it still gets most pieces of this size.
_PIECE_BYTES = 256 << 10


@dataclass
class Parsed:
    shape: Shape | None
    tables: list[pa.Table] = field(default_factory=list)
    lines: int = 0
    bad: list[BadLine] = field(default_factory=list)
    changes: dict[str, int] = field(default_factory=dict)


class JsonPart(Part):
    def __init__(self, file: File, name: str, schema: Schema | None) -> None:
        self._file, self._given = file, schema
        self.name, self.files, self.weight = name, [file], file.info.size
        self.identity = None if schema and schema.has_media else file.identity

    def tables(self, reading: Reading) -> Iterator[pa.Table]:
        media = MediaFiles(self._file.folder)
        return media.embedded(self._tables(reading), self._given or Schema({}), reading)

    def _tables(self, reading: Reading) -> Iterator[tuple[pa.Table, int]]:
        def parsed(block: Block | BrokenFileError) -> tuple[Block, Parsed] | BrokenFileError:
            if isinstance(block, BrokenFileError):
                return block
            result = parse_block(block.data, reading.shape, self._given, not reading.reject)
            return block._replace(data=memoryview(b"")), result

        line = 1
        for each in reading.crew.map(parsed, self._blocks(reading.batch_bytes)):
            if isinstance(each, BrokenFileError):
                where = each.line or line + each.further
                raise HfxError(f"{self._file}, line {where}: {each.reason}.")
            block, result = each
            self._report(result, block.lines or range(line, line + result.lines), reading)
            line += result.lines
            if reading.shape:
                before, reading.shape = reading.shape, reading.shape.merge(result.shape)
                if reading.shape.recipe != before.recipe:
                    reading.schema = reading.shape.schema
            if not (tables := result.tables):
                continue
            if tables[0].num_columns:
                yield pa.concat_tables(tables), block.weight
            else:  # Joining tables without columns would lose their number of rows.
                yield from ((table, 0) for table in tables)

    def _blocks(self, size: int) -> Iterator[Block | BrokenFileError]:
        """A fault comes in its turn, when the lines before it have been counted."""
        try:
            yield from blocks(self._file, size)
        except BrokenFileError as error:
            yield error

    def _report(self, result: Parsed, lines: Sequence[int], reading: Reading) -> None:
        for change, index in result.changes.items():
            reading.warn(change, f"{self._file}, line {lines[index]}: {change}. There may be more.")
        for index, reason, text in result.bad:
            if reading.reject is None:
                raise HfxError(
                    f"{self._file}, line {lines[index]}: {reason}. Fix the line, or set bad lines "
                    "aside with --on-error skip (on_error='skip')."
                )
            kept = text.removesuffix(b"\r").decode(errors="surrogateescape")
            record = {"file": self.name, "line": lines[index], "error": reason, "text": kept}
            reading.reject(json.dumps(record).encode() + b"\n")


def parse_block(
    data: memoryview, shape: Shape | None, given: Schema | None, stop_at_bad: bool = False
) -> Parsed:
    """Parse with the `given` schema, or else with `shape`, widened until all records fit."""
    while True:
        schema = shape.schema if shape else given
        assert schema
        if (table := fast.parse(data, schema, shape)) is not None:
            return Parsed(shape, [table], table.num_rows)
        result = Parsed(shape)
        for piece in _pieces(bytes(data)):
            _parse_piece(piece, result, given)
            if result.bad and stop_at_bad:
                return result
        if not (shape and result.shape) or result.shape.recipe == shape.recipe:
            return result
        shape = result.shape


def _pieces(data: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(data):
        stop = data.find(b"\n", start + _PIECE_BYTES) + 1 or len(data)
        yield data[start:stop]
        start = stop


def _parse_piece(piece: bytes, result: Parsed, given: Schema | None) -> None:
    lines = piece.removesuffix(b"\n").split(b"\n")
    first, result.lines = result.lines, result.lines + len(lines)
    shape = result.shape
    schema = shape.schema if shape else given
    assert schema
    tidy = b"\n".join(filter(None, (line.strip(b" \t\r") for line in lines)))
    if not tidy:
        return
    if (table := fast.parse(memoryview(tidy), schema, shape)) is not None:
        result.tables.append(table)
        return
    records = exact.parse(lines)
    if shape:
        result.shape = shape = shape.merge(Shape.of(records.values))
        table = build_table(records.values, shape.recipe, shape.schema)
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
